"""What the GPU back ends share: a printer, the handling of memory and runs, and calls into drivers."""
