environments:
  shipped: {python: app/.venv}   # ExecuTorch 1.4.1, as in the app
  next: {}                       # the one that opgap is installed in
models:
  - upgrade.py:cropping
targets:
  - xnnpack-fp32
  - {name: old-app, backend: xnnpack, device: {environment: shipped}}
