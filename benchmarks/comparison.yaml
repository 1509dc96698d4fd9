# The cells of inspector_recipe.py, with one sample each, which also calibrates.
name: comparison
models:
  - {name: resnet18, source: "timm:resnet18.a1_in1k"}
  - {name: minilm, source: "hf:sentence-transformers/all-MiniLM-L6-v2", inputs: sentence.txt}
targets: [xnnpack-fp32, xnnpack-int8]
