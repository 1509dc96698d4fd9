"""The handles stage: numbers the operators, and records the float reference tensors."""
