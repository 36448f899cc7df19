"""`kernlet devices`."""

from __future__ import annotations

import os

from kernlet.backends import registry
from kernlet.cli.terminal import show_table
from kernlet.core.errors import DeviceError


def _gpu_advice(kind: str) -> str:
    """For a back end that found only software drivers."""
    advice = "no GPU. If there is one, install its driver, and check your access to /dev/dri."
    if kind == "opencl":
        advice += " Intel's Gen8 to Gen11 GPUs need Intel's legacy OpenCL runtime."
        if not os.environ.get("RUSTICL_ENABLE"):
            advice += (
                " Mesa's Rusticl hides its devices until RUSTICL_ENABLE names a driver,"
                " such as panfrost, v3d, iris or radeonsi."
            )
    return advice


def devices() -> None:
    """List the devices, and say what to install for those that are missing."""
    usable, rows, remarks = registry.devices(), [], []
    for kind in registry.KINDS:
        try:
            best = registry.device(kind)
        except DeviceError as error:
            remarks.append(f"{kind}: {error}")
            continue
        if kind != "cpu" and not best.is_gpu:
            remarks.append(f"{kind}: {_gpu_advice(kind)}")
        for number, device in enumerate(device for device in usable if device.kind == kind):
            rows.append(
                [f"{kind}:{number}" if number else kind, "GPU" if device.is_gpu else "CPU", device.name]
            )
    show_table(rows, ["Device", "Runs on", "Name"])
    for remark in remarks:
        print(f"\n{remark}")
