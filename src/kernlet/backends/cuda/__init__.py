"""NVIDIA GPUs through CUDA's driver and NVRTC, without the toolkit."""

from kernlet.backends.cuda.device import adopt, discover

__all__ = ["adopt", "discover"]
