"""Places temporaries in one block of memory, so that those alive at the same time do not overlap."""

from __future__ import annotations

import bisect
import heapq
import math
from collections.abc import Sequence
from typing import Any

from kernlet.runtime.plan import ALIGNMENT, Temporary


def place(temporaries: Sequence[Temporary], sizes: Sequence[int]) -> tuple[list[int], int]:
    """The offsets and the total. Each takes the lowest gap that fits, so the memory in use stays in cache."""
    live: list[tuple[int, int, int]] = []  # a heap of the last step, the start and the end
    edges: list[Any] = [0, math.inf]  # the start and the end of each gap in turn
    offsets, total = [], 0
    for temporary in temporaries:
        nbytes, gap = sizes[temporary.nbytes], 0
        if not nbytes:
            offsets.append(0)
            continue
        while live and live[0][0] < temporary.first:
            for edge in heapq.heappop(live)[1:]:
                _toggle(edges, edge)
        nbytes += -nbytes % ALIGNMENT
        while edges[gap + 1] < edges[gap] + nbytes:
            gap += 2
        start = edges.pop(gap)
        _toggle(edges, start + nbytes)
        heapq.heappush(live, (temporary.last, start, start + nbytes))
        offsets.append(start)
        total = max(total, start + nbytes)
    return offsets, total + ALIGNMENT if temporaries else 0


def _toggle(edges: list[Any], edge: int) -> None:
    """Where two gaps meet, or one becomes empty, there is no edge any more."""
    at = bisect.bisect_left(edges, edge)
    if edges[at] == edge:
        del edges[at]
    else:
        edges.insert(at, edge)
