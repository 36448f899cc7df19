"""Neural-network inference on any device, from kernels generated at run time."""

from typing import Any

from kernlet.api.adopt import adopt
from kernlet.api.dlpack import from_dlpack
from kernlet.api.load import load
from kernlet.api.program import Program
from kernlet.api.tensor import Tensor, tensor
from kernlet.backends.device import Device
from kernlet.backends.registry import device, devices
from kernlet.core.errors import DeviceError, Error, ModelError, UnsupportedError, ValidationError
from kernlet.core.info import TensorInfo
from kernlet.core.quant import Quant

__version__ = "0.1.0"
__all__ = [
    "Device",
    "DeviceError",
    "Error",
    "ModelError",
    "Program",
    "Quant",
    "Tensor",
    "TensorInfo",
    "UnsupportedError",
    "ValidationError",
    "adopt",
    "device",
    "devices",
    "from_dlpack",
    "load",
    "tensor",
]


def __getattr__(name: str) -> Any:
    """Operators and the compiler load on first use: a program that runs a cached model needs neither."""
    if not name.startswith("_"):
        from kernlet.api import namespace

        if name in namespace.names():
            return globals().setdefault(name, namespace.find(name))
    raise AttributeError(f"module 'kernlet' has no attribute {name!r}")


def __dir__() -> list[str]:
    from kernlet.api import namespace

    return sorted({*globals(), *namespace.names()})
