"""Data types, sizes, quantization, tensor descriptions, errors, limits, files and the disk cache."""
