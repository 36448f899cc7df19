"""The public names that need the compiler."""

from __future__ import annotations

from typing import Any

from kernlet.api.calls import public
from kernlet.api.configure import Status, configure, validate
from kernlet.ops.activations import Activation
from kernlet.ops.registry import operators

_OTHERS = {"Activation": Activation, "Status": Status, "configure": configure, "validate": validate}


def names() -> set[str]:
    return {*_OTHERS, *operators()}


def find(name: str) -> Any:
    return _OTHERS.get(name) or public(name, operators()[name])
