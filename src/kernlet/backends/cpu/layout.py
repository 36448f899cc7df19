"""Byte offsets in the records that Python and the generated scheduler both use."""

from kernlet.core.info import MAX_RANK

# The pool. Words that different threads write are 128 bytes apart, to keep them off each other's cache lines.
SPINS, ACQUIRE, RELEASE, YIELD = 0, 8, 16, 24
BUSY = 128
JOB = 256
DONE = 384
LANES = 512

# One thread's lane, which starts with its range of chunks.
SLEEPING, LOCK, ARGUMENT = 8, 16, 24
LANE_BYTES = 128

# The record of a direct call: the interpreter's objects and functions, what to run, then the operands.
NONE, ARRAY_TYPE, NEW_ARRAY, NEW_TUPLE, INCREMENT, DECREMENT, RELEASE_GIL, RESTORE_GIL = range(0, 64, 8)
TABLE, CONSTANTS, INPUTS, COUNT, OPERANDS = range(64, 104, 8)

# One operand. IN_PLACE has a bit for each input that an output may overwrite.
DTYPE, RANK, NBYTES, IN_PLACE, SHAPE = range(0, 40, 8)
OPERAND_BYTES = SHAPE + 8 * MAX_RANK

# CPython's and NumPy's objects, as their public headers lay them out.
OBJECT_TYPE = object.__basicsize__ - 8
TUPLE_SIZE = object.__basicsize__
TUPLE_ITEMS = tuple.__basicsize__
ARRAY_DATA, ARRAY_RANK, ARRAY_SHAPE, _, _, ARRAY_DTYPE, ARRAY_FLAGS = (
    object.__basicsize__ + 8 * i for i in range(7)
)
DTYPE_KIND = object.__basicsize__ + 8  # one word of a dtype holds its kind, byte order and number
