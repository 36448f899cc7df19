"""Byte offsets in the records that Python and the generated scheduler both use."""

# The pool. Words that different threads write are 128 bytes apart, to keep them off each other's cache lines.
SPINS, ACQUIRE, RELEASE, YIELD = 0, 8, 16, 24
BUSY = 128
JOB = 256
DONE = 384
LANES = 512

# One thread's lane, which starts with its range of chunks.
SLEEPING, LOCK, ARGUMENT = 8, 16, 24
LANE_BYTES = 128

# CPython's and NumPy's objects, as their public headers lay them out.
TUPLE_SIZE = object.__basicsize__
TUPLE_ITEMS = tuple.__basicsize__
ARRAY_DATA = object.__basicsize__
