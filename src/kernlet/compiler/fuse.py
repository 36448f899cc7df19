"""Cuts a graph into jobs, each of which becomes one kernel.

Values stay lazy for as long as they can: views only change how terms index memory, maps grow the term, and
memory is written where several kernels need a value or where two loop nests meet.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kernlet.backends.device import CONSTANTS
from kernlet.compiler.lazy import Lazy, Rearrangement, backward
from kernlet.compiler.lower import skeletons
from kernlet.compiler.ownership import Ownership, parts_of, widens
from kernlet.compiler.placement import Placement
from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import Shape, Size
from kernlet.core.strided import Strided
from kernlet.graph import fold
from kernlet.graph.functions import FUNCTIONS
from kernlet.graph.tracing import Graph
from kernlet.graph.value import VIEWS, Value, in_order
from kernlet.ir.target import Target
from kernlet.kernels import terms
from kernlet.kernels.ordered import Ordered
from kernlet.kernels.terms import Contraction, Job, Rows, Storage, Term

_LONGEST_ORIGIN = 160  # TFLite's converter joins the names of all that it fuses
_MOST_TERMS = 160  # in one kernel; more would spill registers and compile slowly
_MOST_STORAGES = 12
_MOST_GUARDS = 3  # each doubles the code of all that it surrounds
_MOST_FOLDS = 4  # each goes through its row again, with all that came before it
_CHEAP_TO_REPEAT = 7  # the cost of a term that may be evaluated again for each tap or repetition
_ROWS_FOR_ALL_WORKERS = 16  # with fewer, and long ones, a reduction needs a kernel that can split them
_LONG_ROW = 16384
_WORTH_A_KERNEL = 4096  # elements


def _apply(function: str, dtype: dt.DType, *args: Term) -> Term:
    return Term("apply", dtype, args, function)


def _index(view: Strided, dtype: dt.DType = dt.int32) -> Term:
    return Term("index", dtype, view=view)


def _size(size: Size, shape: Shape, dtype: dt.DType) -> Term:
    if isinstance(size, int):
        return Term("literal", dtype, attr=size)
    return _index(Strided(shape, (0,) * len(shape), size), dtype)


class Fusion(Placement):
    """`views` lays out the operands that are not dense. Unless `enabled`, each value has its own kernel."""

    def __init__(self, graph: Graph, target: Target, views: dict[int, Strided], enabled: bool = True) -> None:
        self.target = target
        self._origins: dict[Term, dict[str, None]] = {}
        self._ends: dict[str, int] = {}  # where the last value of each origin comes in the order

        order = in_order(graph.outputs.values(), stop=lambda value: fold.known(value) is not None)
        leaves = {value for value in order if fold.known(value) is not None}
        super().__init__(graph, views, Ownership(order, set(graph.outputs.values()), leaves))
        for value in order:
            if value not in self._lazies:
                self._lazies[value] = (
                    self._known(value) if value in leaves else getattr(self, f"_{value.op}")(value)
                )
                self._note_origins(value)
                if value not in leaves and (not enabled or self._must_store(value)):
                    self.stored(value)
        for value, place in self._outputs:
            self._write(self._lazies[value], place)

    def _note_origins(self, value: Value) -> None:
        lazy = self._lazies[value]
        if not lazy.is_stored and not value.is_constant:
            self._ends[value.origin] = len(self._lazies)
            sources = [self._lazies[source].term for source in value.inputs if source in self._lazies]
            earlier = {name: None for term in sources for name in self._origins.get(term, ())}
            self._origins.setdefault(lazy.term, {**earlier, value.origin: None})

    def origins(self, job: Job) -> list[str]:
        """The operators, or a model's nodes, whose work is in a job."""
        found = {
            name: None for one in (*job.earlier, job) for name in self._origins.get(one.term, ()) if name
        }
        return [name[:_LONGEST_ORIGIN] for name in sorted(found, key=lambda name: self._ends.get(name, 0))]

    def _must_store(self, value: Value) -> bool:
        lazy, ownership = self._lazies[value], self.ownership
        if value in ownership.shared:
            # Arithmetic on sizes and coordinates alone reads no memory, and scalars are computed once anyway.
            return (
                lazy.anchor is not None
                or bool(terms.loads(lazy.term))
                or terms.cost(lazy.term) > _CHEAP_TO_REPEAT
            )
        if ownership.uses[value] > 1:  # each pass of a reduction, or tap of a window, would compute it again
            if value in ownership.feeds_reduction and isinstance(lazy.anchor, Contraction):
                return True
            if value in ownership.feeds_window and (lazy.anchor or terms.cost(lazy.term) >= _CHEAP_TO_REPEAT):
                return True
        whole = terms.walk(lazy.term)
        if sum(term.op == "fold" for term in whole) > _MOST_FOLDS and value.op == "map":
            return True
        storages = {term.attr for term in whole if term.op == "load"}
        varying = sum(storage.slot != CONSTANTS for storage in storages)
        return varying > _MOST_STORAGES or len(storages) > 3 * _MOST_STORAGES or len(whole) > _MOST_TERMS

    # Values as operands

    def unanchored(self, value: Value, repeated: bool = False) -> Lazy:
        """The value as a term that another kernel can evaluate, perhaps several times over."""
        self._store_before_widening(value)
        lazy = self._lazies[value]
        varies = any(stride != 0 for view in terms.views(lazy.term) for stride in view.strides)
        if lazy.anchor is not None or (repeated and varies and terms.cost(lazy.term) > _CHEAP_TO_REPEAT):
            return self.stored(value)
        return lazy

    def _store_before_widening(self, value: Value) -> None:
        """If an anchored value is a few cheap steps from a narrower one, that is the one to write."""
        chain = [value]
        while chain[-1].op in ("reshape", "transpose", "map") and not widens(chain[-1]) and len(chain) < 8:
            anchored = {
                source
                for source in chain[-1].inputs
                if source in self._lazies and self._lazies[source].anchor
            }
            is_cheap = chain[-1].op != "map" or FUNCTIONS[chain[-1].attrs["function"]].cost == 1
            if (
                len(anchored) != 1
                or not is_cheap
                or min(source.dtype.size for source in anchored) > value.dtype.size
            ):
                break
            chain.append(anchored.pop())
        narrow = widens(chain[-1]) and chain[-1].inputs[0].dtype.size < value.dtype.size
        if narrow and all(self._lazies[link].anchor is not None for link in chain):
            self.unanchored(chain[-1].inputs[0])
            for link in reversed(chain):
                self._lazies[link] = getattr(self, f"_{link.op}")(link)

    def _broadcast(self, value: Value, shape: Shape) -> Term:
        aligned = (1,) * (len(shape) - value.rank) + value.shape
        repeated = sizes.guess(sizes.product(shape)) > sizes.guess(sizes.product(aligned))
        term = self.unanchored(value, repeated).term

        def change(view: Strided) -> Strided:
            return Strided(aligned, (0,) * (len(shape) - value.rank) + view.strides, view.offset).expand(
                shape
            )

        return term if value.shape == shape else terms.viewed(term, value.shape, change)

    # One method for each primitive

    def _known(self, value: Value) -> Lazy:
        array, source = fold.known(value), value
        assert array is not None
        while source.op in VIEWS:
            source = source.inputs[0]
        if source.attrs.get("literal"):
            return Lazy(Term("literal", value.dtype, attr=source.attrs["array"].item()), value.shape)
        if array.dtype == object:
            return self._sizes(value, array)
        if (table := value.attrs.get("table")) is not None:
            storage = Storage(CONSTANTS, table.nbytes, table)
            return Lazy(Term("load", value.dtype, attr=storage, view=Strided.dense(())), ())
        contents = np.asarray(fold.unrepeated(array), order="C")
        view = (
            Strided.dense(contents.shape).expand(value.shape) if contents.size else Strided.dense(value.shape)
        )
        return Lazy(
            Term("load", value.dtype, attr=Storage(CONSTANTS, contents.nbytes, contents), view=view),
            value.shape,
        )

    def _sizes(self, value: Value, array: np.ndarray) -> Lazy:
        position = _index(Strided.dense(value.shape))
        term, *others = (_size(size, value.shape, value.dtype) for size in array.flat)
        for number, other in enumerate(others, 1):
            here = _apply("equal", dt.bool_, position, _size(number, (), dt.int32))
            term = _apply("where", value.dtype, here, other, term)
        return Lazy(term, value.shape)

    def _iota(self, value: Value) -> Lazy:
        return Lazy(_index(Strided.dense(value.shape)), value.shape)

    def _reshape(self, value: Value) -> Lazy:
        (source,) = value.inputs
        step = Rearrangement(source.shape, value.shape, value.attrs.get("order"))
        lazy = self._lazies[source]
        return lazy.rearranged(step) or self._copied(lazy, step, value)

    _transpose = _reshape

    def _slice(self, value: Value) -> Lazy:
        return self._viewed(
            value, lambda view: view.slice(value.attrs["starts"], value.shape, value.attrs["steps"])
        )

    def _viewed(self, value: Value, change: Callable[[Strided], Strided], repeated: bool = False) -> Lazy:
        source = value.inputs[0]
        return Lazy(terms.viewed(self.unanchored(source, repeated).term, source.shape, change), value.shape)

    def _expand(self, value: Value) -> Lazy:
        return self._spread(value.inputs[0], value.shape) or Lazy(
            self._broadcast(value.inputs[0], value.shape), value.shape
        )

    def _spread(self, value: Value, shape: Shape) -> Lazy | None:
        """The value in that shape, if it can keep its anchor: a reduction may spread over its own axes."""
        lazy = self._lazies[value]
        if lazy.anchor is None:
            return None
        if value.shape == shape:
            return lazy
        if (
            isinstance(lazy.anchor, Rows)
            and not lazy.pending
            and lazy.anchor.shape == shape
            and _is_one_stage(lazy.anchor)
        ):
            return replace(lazy, shape=shape)
        return None

    def _map(self, value: Value) -> Lazy:
        anchored = {source: lazy for source in value.inputs if (lazy := self._spread(source, value.shape))}
        # The kernel of the last contraction takes the map as its epilogue, and the other operands join it.
        lead = max(
            reversed(anchored.values()), key=lambda lazy: isinstance(lazy.anchor, Contraction), default=None
        )
        args: dict[Value, Term] = {}
        for source in value.inputs:
            if lead and source in anchored and _same_kernel(anchored[source], lead):
                args[source] = anchored[source].term
                continue
            term: Term | None = self._broadcast(source, value.shape)
            if lead and term:
                term = terms.try_viewed(term, value.shape, lambda view: backward(view, lead.pending))
            if term is None:
                for other in anchored:
                    self.stored(other)
                return self._map(value)
            args[source] = term
        term = _apply(value.attrs["function"], value.dtype, *(args[source] for source in value.inputs))
        if (
            widens(value)
            and term.attr == "cast"
            and term.args[0].op == "apply"
            and term.args[0].attr in _NARROWINGS
        ):
            term = _without_narrowing(term)
        return replace(lead, term=term) if lead else Lazy(term, value.shape)

    def _concat(self, value: Value) -> Lazy:
        largest = max(
            value.inputs, key=lambda part: (not part.is_constant, sizes.guess(sizes.product(part.shape)))
        )
        self._home(value, self._lazies[largest].layout() or Strided.dense(largest.shape))
        for part, start in parts_of(value):
            self._write(self._lazies[part], self._part_of(value, start, part.shape))
        return Lazy(self._homes[value], value.shape)

    def _guarded(self, value: Value, change: Callable[[Strided], Strided], fill: Term) -> Term:
        """The input of a pad or a window, under a view that passes its edges on the padded axes."""
        shape, is_window = value.inputs[0].shape, value.op == "window"
        if sum(term.op == "guard" for term in terms.walk(self._lazies[value.inputs[0]].term)) >= _MOST_GUARDS:
            self.stored(value.inputs[0])
        body = self._viewed(value, change, repeated=is_window).term
        axes = [
            axis
            for axis, amounts in enumerate(value.attrs["padding"])
            if not all(sizes.at_most(n, 0) for n in amounts)
        ]
        if not axes:
            return body
        coordinates = (
            Strided(shape, tuple(int(other == axis) for other in range(len(shape)))) for axis in axes
        )
        indices = [_index(change(coordinate)) for coordinate in coordinates]
        limits = tuple(shape[axis] for axis in axes)
        return Term("margin" if is_window else "guard", body.dtype, (body, fill, *indices), limits)

    def _pad(self, value: Value) -> Lazy:
        starts = tuple(-before for before, _ in value.attrs["padding"])
        fill = self._broadcast(value.inputs[1], value.shape)
        return Lazy(
            self._guarded(value, lambda view: view.slice(starts, value.shape, (1,) * value.rank), fill),
            value.shape,
        )

    def _window(self, value: Value) -> Lazy:
        taps, dilations = value.attrs["taps"], value.attrs["dilations"]
        starts = tuple(-before for before, _ in value.attrs["padding"])
        axes = [axis for axis, count in enumerate(taps) if count > 1]

        def change(view: Strided) -> Strided:
            outer = view.slice(starts, value.shape, value.attrs["strides"])
            strides = tuple(view.strides[axis] * dilations[axis] for axis in axes)
            return Strided(
                outer.shape + tuple(taps[axis] for axis in axes), outer.strides + strides, outer.offset
            )

        # The window's reduction stands in for the fill.
        body = self._guarded(value, change, Term("literal", value.inputs[0].dtype, attr=0))
        return Lazy(
            Term(
                "window", value.dtype, (body,), (value.attrs["function"], tuple(taps[axis] for axis in axes))
            ),
            value.shape,
        )

    def _gather(self, value: Value) -> Lazy:
        source, *positions = value.inputs
        load, index_type = self.stored(source).term, self.target.index
        assert load.view is not None
        strides: list[Size] = [0] * value.rank
        offsets: list[Term] = []
        for size, stride, axis in zip(source.shape, load.strides, value.attrs["follows"], strict=True):
            if axis is not None:
                strides[axis] += stride
                continue
            position = _apply(
                "at_most",
                dt.int32,
                self._broadcast(positions.pop(0), value.shape),
                _size(size - 1, value.shape, dt.int32),
            )
            position = _apply(
                "cast", index_type, _apply("at_least", dt.int32, position, _size(0, (), dt.int32))
            )
            offset = _apply("multiply", index_type, position, _size(stride, value.shape, index_type))
            offsets = [_apply("add", index_type, offsets[0], offset) if offsets else offset]
        view = Strided.of(value.shape, strides, load.view.offset)
        return Lazy(Term("load", value.dtype, tuple(offsets), load.attr, view), value.shape)

    def _reduce(self, value: Value) -> Lazy:
        (source,) = value.inputs
        rows, lazy = Rows(source.shape, value.attrs["axes"]), self._lazies[source]
        if lazy.anchor != rows or lazy.pending:
            lazy = self.unanchored(source)
        return Lazy(Term("fold", value.dtype, (lazy.term,), value.attrs["function"]), value.shape, rows)

    def _ordered(self, value: Value) -> Lazy:
        if value.op == "regions":
            self.dense(value.inputs[0])
        operands = tuple(self.unanchored(source, repeated=True).term for source in value.inputs)
        place = self._reshaped_home(value) or self.new_place(Strided.dense(value.shape), value.dtype)
        self.jobs.append(Job(value.shape, Term("operands", value.dtype, operands), place, Ordered(value)))
        self._origins[self.jobs[-1].term] = {value.origin: None}
        return Lazy(place, value.shape)

    _scan = _sort = _merge = _search = _scatter = _combine = _regions = _suppress = _ordered

    # The nodes of `graph.loops`

    def _entry(self, history: Term, position: Size) -> Term:
        """The place of one step's state."""
        assert history.view is not None
        shape, strides, _ = history.view
        return replace(history, view=Strided(shape[1:], strides[1:], position * strides[0]))

    def _history(self, value: Value) -> Lazy:
        place = self.new_place(Strided.dense(value.shape), value.dtype)
        self._write(self._lazies[value.inputs[0]], self._entry(place, 0))
        return Lazy(place, value.shape)

    def _loop(self, value: Value) -> Lazy:
        for source in value.inputs:
            self.stored(source)
        self._loop_start = len(self.jobs)
        return Lazy(_size(0, (), value.dtype), ())

    def _advance(self, value: Value) -> Lazy:
        history, state = (self._lazies[source] for source in value.inputs)
        place = self._entry(history.term, sizes.STEP + 1)
        self._write(state, place)
        return Lazy(place, value.shape)

    def _loop_end(self, value: Value) -> Lazy:
        count, body = value.inputs[0].attrs["count"], self.jobs[self._loop_start :]
        self.jobs[self._loop_start :] = [replace(job, repeats=count) for job in body]
        return self._lazies[value.inputs[0]]

    def _filled(self, value: Value) -> Lazy:
        return self._lazies[value.inputs[1]]

    def _packed_contract(self, value: Value) -> Lazy:
        x, weights, fill = value.inputs
        leading = value.shape[:-3]
        shape = (*leading, *x.shape[-3:])
        is_packed = value.attrs["tile"] != terms.UNPACKED
        packed = (self.dense(weights) if is_packed else self.unanchored(weights, repeated=True)).term
        packed = terms.viewed(
            packed, weights.shape, lambda view: view.expand((*leading, *weights.shape[len(leading) :]))
        )
        lazy = self._lazies[x]
        spec = Contraction(lazy.term, shape, packed, self.unanchored(fill).term, **value.attrs)
        is_source = isinstance(lazy.anchor, Contraction) and not lazy.pending and lazy.shape == shape
        if is_source and skeletons(self.target).can_chain(lazy.anchor, spec, self.target):
            spec = replace(spec, source=lazy.anchor)
        else:
            if terms.cost(self.unanchored(x).term) > 2 * _CHEAP_TO_REPEAT:
                self.stored(x)
            channel_stride = terms.main_view(x.shape, self._lazies[x].term).strides[-1]
            is_large = (
                sizes.guess(x.shape[-1]) >= 8 and sizes.guess(sizes.product(x.shape)) >= _WORTH_A_KERNEL
            )
            if not self.target.work_groups and channel_stride not in (0, 1) and is_large:
                self.dense(x)  # a map transposes whole squares at once
            spec = replace(spec, x=self._broadcast(x, shape))
        return Lazy(Term("product", value.dtype), value.shape, spec)


_NARROWINGS = ("narrow", "narrow_saturating")


def _without_narrowing(cast: Term) -> Term:
    """Widens from the int32 that was about to be packed."""
    (narrow,) = cast.args
    value = narrow.args[0] if narrow.attr == "narrow" else terms.clamped(narrow.args[0], narrow.dtype)
    fits = cast.dtype.size < 4 and cast.dtype.is_signed
    return _apply("narrow" if fits else "cast", cast.dtype, value)


def _is_one_stage(rows: Rows) -> bool:
    """Whether each worker can have whole rows."""
    length = sizes.guess(sizes.product(rows.shape[axis] for axis in rows.axes))
    return length <= _LONG_ROW or sizes.guess(sizes.product(rows.shape)) >= length * _ROWS_FOR_ALL_WORKERS


def _same_kernel(a: Lazy, b: Lazy) -> bool:
    if a.anchor != b.anchor or a.pending != b.pending or a.shape != b.shape:
        return False
    folds = {term for term in terms.walk(a.term, b.term) if term.op == "fold"}
    return len(folds) <= 1 or _is_one_stage(a.anchor)
