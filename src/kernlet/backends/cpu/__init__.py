"""The CPU back end: LLVM compiles the kernels, and they run on a pool of native threads."""

from kernlet.backends.cpu.device import CpuDevice


def discover() -> list[CpuDevice]:
    return [CpuDevice()]
