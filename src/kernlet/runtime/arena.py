"""Places temporaries in one block of memory, so that those alive at the same time do not overlap."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from kernlet.runtime.plan import ALIGNMENT, Temporary


def place(temporaries: Sequence[Temporary], sizes: Sequence[int]) -> tuple[list[int], int]:
    """The offsets and the total. Each takes the lowest gap that fits, so the memory in use stays in cache."""
    live: list[tuple[int, int, int]] = []  # start, end, last step
    offsets, total = [], 0
    for temporary in temporaries:
        nbytes = sizes[temporary.nbytes]
        if not nbytes:
            offsets.append(0)
            continue
        nbytes += -nbytes % ALIGNMENT
        live = [block for block in live if block[2] >= temporary.first]
        offset = 0
        for start, end, _ in live:
            if start - offset >= nbytes:
                break
            offset = end
        bisect.insort(live, (offset, offset + nbytes, temporary.last))
        offsets.append(offset)
        total = max(total, offset + nbytes)
    return offsets, total + ALIGNMENT if temporaries else 0
