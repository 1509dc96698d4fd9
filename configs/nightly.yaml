# Pretrained models on real inputs. Needs the "hubs" extra, and downloads the models once.
name: nightly
models:
  - name: resnet18
    source: timm:resnet18.a1_in1k
    inputs: samples/photos/test
    calibration: samples/photos/calibration
  - name: minilm
    source: hf:sentence-transformers/all-MiniLM-L6-v2
    inputs: samples/sentences/test.txt
    calibration: samples/sentences/calibration.txt
    expect: {xnnpack-int8: gap} # Its activations have outliers that static int8 cannot hold.
targets:
  - xnnpack-fp32
  - xnnpack-int8
