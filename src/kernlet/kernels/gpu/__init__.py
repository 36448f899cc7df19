"""Loop nests for workers that are work-items in groups, in any GPU language."""

from kernlet.kernels.gpu.contract import can_chain, contract_kernels, pack_weights
from kernlet.kernels.gpu.map import map_kernels
from kernlet.kernels.gpu.reduce import reduce_kernels

__all__ = ["can_chain", "contract_kernels", "map_kernels", "pack_weights", "reduce_kernels"]
