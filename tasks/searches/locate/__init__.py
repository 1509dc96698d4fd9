"""Searches by lowering parts of a model, for what taps cannot show: crashes and hidden faults."""
