"""One kernel for a contraction or, where sizes are open, a few for the host to choose from."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from kernlet.core import sizes
from kernlet.core.sizes import Size
from kernlet.ir.target import Target
from kernlet.kernels import choices
from kernlet.kernels.emitter import Built
from kernlet.kernels.gpu import budget, multiples
from kernlet.kernels.terms import Job
from kernlet.runtime import size_table

_SCALES = (1, 8, 64)  # of open sizes, from the smallest that is likely


def likely(size: Size, least: int, scale: int) -> int:
    if isinstance(size, int):
        return max(size, 1)
    table = size_table.SizeTable()
    position = table.add(size)
    return max(size_table.evaluate(table.entries, defaultdict(lambda: 1))[position], least) * scale


def kernels(
    job: Job,
    target: Target,
    count: Size,
    alignments: tuple[int, int],
    problem_at: Callable[[int], Any],
    ranked: Callable[[Any, Target], Sequence[Any]],
    build: Callable[[Job, Any, Size], Built],
) -> list[Built]:
    """`count` is the product of a problem's images, pixels and vectors, and `build` takes a ranked tile.

    The largest problems get a further kernel, for a depth and channels that are multiples of `alignments`.
    """
    largest = {}  # the problem that each tile ranks first for
    for problem in dict.fromkeys(map(problem_at, _SCALES if budget.is_large(target) else _SCALES[1:2])):
        largest[ranked(problem, target)[0]] = problem
    results = {problem: problem.images * problem.pixels * problem.vectors for problem in largest.values()}
    ladder = sorted(results, key=results.__getitem__)
    borders = (math.isqrt(results[a] * results[b]) for a, b in itertools.pairwise(ladder))
    reached = [1, *(sizes.less(border, count) for border in borders), 0]
    variants = [(job, problem, reached[n] - reached[n + 1]) for n, problem in enumerate(ladder)]
    if len(variants) > 1:
        aligned, whole_steps = multiples.assuming(job, job.anchor.x_shape[-1], alignments[0])
        aligned, whole_vectors = multiples.assuming(aligned, aligned.shape[-1], alignments[1])
        _, problem, is_largest = variants.pop()
        is_aligned = whole_steps * whole_vectors
        variants += [
            (aligned, problem, is_largest * is_aligned),
            (job, problem, is_largest * (1 - is_aligned)),
        ]

    def variant(job: Job, problem: Any, on: Size) -> list[Built]:
        return choices.best(job, problem, ranked(problem, target), lambda tile: [build(job, tile, on)])

    return [built for job, problem, on in variants if on != 0 for built in variant(job, problem, on)]
