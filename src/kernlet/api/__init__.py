"""What users call: Tensor, operators, validate, configure and load."""
