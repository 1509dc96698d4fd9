# Two small models, and nothing to download. The second meets a real fault in ExecuTorch 1.6.
name: demo
models:
  - source: demo_models.py:classifier
  - source: demo_models.py:fractional_resize
    expect: {xnnpack-fp32: gap, xnnpack-int8: gap}
targets:
  - portable-fp32
  - xnnpack-fp32
  - xnnpack-int8
