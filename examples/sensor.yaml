models:
  - name: sensor
    source: sensor.py:build
    inputs: sensor.npz
    metrics:
      accuracy: {max_drop: 0.02}
targets: [xnnpack-int8]
