# Two classifiers on Arm's backends, OpenVINO and Core ML. Needs their extras and "timm".
name: zoo-backends
x-photos: &photos
  inputs: samples/photos/test
  calibration: samples/photos/calibration
models:
  - {name: resnet18, source: "timm:resnet18.a1_in1k", <<: *photos}
  - {name: mobilenetv2, source: "timm:mobilenetv2_100.ra_in1k", <<: *photos}
targets:
  - tosa-fp32
  - tosa-int8
  - vgf-fp32
  - vgf-int8
  - ethosu-int8
  - openvino-fp32
  - openvino-int8
  - coreml-fp16
