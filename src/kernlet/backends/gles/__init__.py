"""OpenGL ES 3.1 compute shaders, through EGL and without a window."""

from kernlet.backends.gles.device import adopt_current, discover

__all__ = ["adopt_current", "discover"]
