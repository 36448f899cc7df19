"""`kernlet devices`."""

from __future__ import annotations

import os

from kernlet.backends import registry
from kernlet.cli import options
from kernlet.cli.terminal import say, show_json, show_table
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


def devices(as_json: options.AsJson = False) -> None:
    """List the devices, and say what to install for those that are missing."""
    remarks = {}
    for kind in registry.KINDS:
        try:
            if not registry.device(kind).is_gpu and kind != "cpu":
                remarks[kind] = _gpu_advice(kind)
        except DeviceError as error:
            remarks[kind] = str(error)
    found = [
        {"device": registry.spec_of(one), "is_gpu": one.is_gpu, "name": one.name}
        for one in registry.devices()
    ]
    if as_json:
        return show_json({"devices": found, "missing": remarks})
    rows = ([str(one["device"]), "GPU" if one["is_gpu"] else "CPU", str(one["name"])] for one in found)
    show_table(rows, ["Device", "Runs on", "Name"])
    for kind, remark in remarks.items():
        say(f"\n{kind}: {remark}")
