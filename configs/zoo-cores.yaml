# Three pretrained models on three emulated Arm cores. Needs the "hubs" extra, and "opgap setup arm".
name: zoo-cores
x-photos: &photos
  inputs: samples/photos/test/cat.jpg
  calibration: samples/photos/calibration
models:
  - {name: resnet18, source: "timm:resnet18.a1_in1k", <<: *photos}
  - {name: mobilenetv3, source: "timm:mobilenetv3_small_100", <<: *photos}
  - name: minilm
    source: hf:sentence-transformers/all-MiniLM-L6-v2
    inputs: samples/sentences/test.txt
    calibration: samples/sentences/calibration.txt
targets:
  - {backend: xnnpack, precision: fp32, device: {cpu: cortex-a53}}
  - {backend: xnnpack, precision: fp32, device: {cpu: cortex-a76}}
  - {backend: xnnpack, precision: fp32, device: {cpu: sme2}}
  - {backend: xnnpack, precision: fp16, device: {cpu: cortex-a53}}
  - {backend: xnnpack, precision: fp16, device: {cpu: cortex-a76}}
  - {backend: xnnpack, precision: fp16, device: {cpu: sme2}}
  - {backend: xnnpack, precision: int8, device: {cpu: cortex-a53}}
  - {backend: xnnpack, precision: int8, device: {cpu: cortex-a76}}
  - {backend: xnnpack, precision: int8, device: {cpu: sme2}}
