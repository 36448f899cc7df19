"""Builds the kernels of equal jobs once. A deep network is a few kinds of layer, again and again."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any

from kernlet.compiler import lower
from kernlet.core.dtypes import DType
from kernlet.core.sizes import Expr
from kernlet.ir.target import Target
from kernlet.kernels import choices, terms
from kernlet.kernels.emitter import Built
from kernlet.kernels.terms import Job, Storage, Term


class _Outline:
    """All of a job but which blocks of memory it uses. Skeletons never look at the contents of those."""

    def __init__(self, job: Job) -> None:
        self.storages: dict[Storage, int] = {}
        self._terms: dict[Term, int] = {}
        self._described: list[Hashable] = []
        self.key = self._of(job), *self._described

    def _of(self, part: Any) -> Any:
        if part is None or type(part) in (int, str) or isinstance(part, Expr | DType):
            return part
        if isinstance(part, float | bool):
            return type(part), repr(part)  # 0.0 equals -0.0, and 1.0 equals True
        if isinstance(part, tuple | list):
            return type(part), *map(self._of, part)
        if isinstance(part, Storage):
            number = self.storages.setdefault(part, len(self.storages))
            return Storage, number, part.slot, part.nbytes, part.contents is None
        if isinstance(part, Term):
            for term in () if part in self._terms else terms.walk(part):
                if term not in self._terms:
                    self._described.append(tuple(map(self._of, vars(term).values())))
                    self._terms[term] = len(self._terms)
            return Term, self._terms[part]
        if dataclasses.is_dataclass(part):
            return type(part), *[self._of(getattr(part, field.name)) for field in dataclasses.fields(part)]
        return object()  # equal to nothing


def kernels(jobs: list[Job], target: Target) -> list[list[Built]]:
    """For each job. Those of equal jobs share their `Kernel`s."""
    first: dict[Hashable, tuple[list[Storage], list[Built], list[choices.Choice]]] = {}
    result, met = [], choices.met()
    for job in jobs:
        outline, earlier = _Outline(job), len(met)
        if (found := first.get(outline.key)) is None:
            result.append(lower.kernels(job, target))
            first[outline.key] = list(outline.storages), result[-1], met[earlier:]
            continue
        storages, built, its_choices = found
        met += its_choices  # the tuner weighs a choice by how often it is met
        own = dict(zip(storages, outline.storages, strict=True))
        for scratch in {storage for one in built for storage in one.storages} - own.keys():
            own[scratch] = dataclasses.replace(scratch) if scratch.contents is None else scratch
        result.append([one._replace(storages=[own[storage] for storage in one.storages]) for one in built])
    return result
