"""Data types, sizes, quantization, tensor descriptions and errors."""
