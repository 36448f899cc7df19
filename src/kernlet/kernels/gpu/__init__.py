"""Loop nests for workers that are work-items in groups, in any GPU language."""

from kernlet.kernels.gpu.contract import contract_kernels, pack_weights
from kernlet.kernels.gpu.map import map_kernels
from kernlet.kernels.gpu.reduce import reduce_kernels

__all__ = ["contract_kernels", "map_kernels", "pack_weights", "reduce_kernels"]
