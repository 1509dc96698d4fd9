# Six pretrained models on real inputs. Needs the "hubs" extra, and downloads 1.3 GB once.
name: zoo
x-photos: &photos
  inputs: samples/photos/test
  calibration: samples/photos/calibration
x-sentences: &sentences
  inputs: samples/sentences/test.txt
  calibration: samples/sentences/calibration.txt
models:
  - {name: resnet50, source: "timm:resnet50.a1_in1k", <<: *photos}
  - {name: vit-base, source: "hf:google/vit-base-patch16-224", <<: *photos}
  - {name: dinov2-small, source: "hf:facebook/dinov2-small", <<: *photos}
  - {name: distilbert, source: "hf:distilbert/distilbert-base-uncased", <<: *sentences}
  - {name: distilgpt2, source: "hf:distilbert/distilgpt2", <<: *sentences}
  - name: whisper-tiny
    source: hf:openai/whisper-tiny
    inputs: samples/speech/test
    calibration: samples/speech/calibration
targets:
  - xnnpack-fp32
  - xnnpack-int8
