"""OpenCL 1.2 and later."""

from kernlet.backends.opencl.device import adopt, discover

__all__ = ["adopt", "discover"]
