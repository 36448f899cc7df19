"""Timing for the command and the benchmarks: kernels, the limits of a device, and other runtimes."""
