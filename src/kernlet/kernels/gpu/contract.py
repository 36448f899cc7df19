"""Picks the loop nest for a contraction."""

from __future__ import annotations

from typing import Any

from kernlet.graph.value import Value
from kernlet.ir.target import Target
from kernlet.kernels import normalize
from kernlet.kernels.emitter import Built
from kernlet.kernels.gpu import dense, depthwise
from kernlet.kernels.terms import Job


def pack_weights(node: Value, target: Target) -> tuple[Value, Any]:
    """The weights of a contract node in the order that its kernel reads them, and its `Contraction.tile`."""
    return (depthwise if node.attrs["depthwise"] else dense).pack_weights(node, target), None


def contract_kernels(job: Job, target: Target) -> list[Built]:
    return [(depthwise if job.anchor.depthwise else dense).build(normalize.contract_job(job), target)]
