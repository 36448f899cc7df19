"""Loop nests for GPUs whose warps exchange values and multiply matrices. All other jobs go to `gpu`."""

from kernlet.kernels.gpu import map_kernels
from kernlet.kernels.warps.attention import can_join
from kernlet.kernels.warps.contract import can_chain, contract_kernels, pack_weights
from kernlet.kernels.warps.rows import reduce_kernels

__all__ = ["can_chain", "can_join", "contract_kernels", "map_kernels", "pack_weights", "reduce_kernels"]
