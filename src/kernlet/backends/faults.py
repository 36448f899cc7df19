"""Raises the errors that kernels find in their data, which are indices out of range.

A Schedule that has `faults` has a last input and a last output that callers do not see. Each is one int32:
0, or the number of a message, counting from 1. The output is never below the input.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from kernlet.backends.device import ArraySpec, Device, Region, Schedule
from kernlet.core.errors import ValidationError

_NONE = np.zeros((), np.int32)
_WORD: ArraySpec = (), _NONE.dtype
_WORDS_KEPT = 256


class _Caller(threading.local):
    def __init__(self) -> None:
        self.words: dict[tuple[str, ...], Region] = {}
        self.errors: list[str] = []


class QueuedFaults:
    """The faults of a GPU's runs that nobody has waited for. Use it with the device's lock held."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._caller = _Caller()
        self._unread: dict[Region, tuple[tuple[str, ...], list[str]]] = {}

    def word(self, messages: tuple[str, ...]) -> Region:
        """Where this thread's runs gather their faults until the next wait."""
        words = self._caller.words
        if messages not in words:
            if max(len(words), len(self._unread)) >= _WORDS_KEPT:
                self.check()
                words.clear()
            words[messages] = Region(self._device.allocate(_NONE.nbytes))
            self._device.write(*words[messages], _NONE)
        self._unread[words[messages]] = messages, self._caller.errors
        return words[messages]

    def check(self) -> None:
        """Raises in the first thread that waits, which may hold the results, and in the one that called."""
        own = self._caller.errors
        if self._unread:
            unread, self._unread, earlier = self._unread, {}, own[:]
            own.clear()  # since reading is a wait too
            for word, (messages, callers) in unread.items():
                self._device.read(*word, number := np.empty(*_WORD))
                if number:
                    self._device.write(*word, _NONE)
                    earlier.append(messages[number - 1])
                    if callers is not own:
                        callers[:] = earlier[-1:]
            own += earlier
        if own:
            message, own[:] = own[0], ()
            raise ValidationError(f"{message} (in a call that was queued before this wait)")


class Watched:
    """The Runner of a Schedule that has `faults`."""

    def __init__(self, device: Device, module: Any, constants: Any, schedule: Schedule) -> None:
        self._device, self._messages, self._inputs = device, schedule.faults, len(schedule.input_bytes)
        inputs, outputs = ((*ends, _NONE.nbytes) for ends in (schedule.input_bytes, schedule.output_bytes))
        whole = schedule._replace(faults=(), input_bytes=inputs, output_bytes=outputs)
        self._run = device.prepare(module, constants, whole)

    def _run_with(self, operands: tuple[Any, ...], before: Any, after: Any) -> None:
        self._run((*operands[: self._inputs], before, *operands[self._inputs :], after))

    def __call__(self, operands: tuple[Any, ...]) -> None:
        self._run_with(operands, _NONE, number := np.empty(*_WORD))
        if number:
            raise ValidationError(self._messages[number - 1])

    def shortcut(
        self, inputs: Sequence[ArraySpec], outputs: Sequence[ArraySpec], in_place: Collection[tuple[int, int]]
    ) -> Callable[..., Any] | None:
        count, messages = len(inputs), self._messages
        native = self._run.shortcut([*inputs, _WORD], [*outputs, _WORD], in_place)  # type: ignore[attr-defined]
        if native is None:
            return None

        def call(*arrays: Any) -> Any:
            if len(arrays) == count:
                results = native(*arrays, _NONE)
            else:
                results = native(*arrays[:count], _NONE, *arrays[count:], np.empty(*_WORD))
            if results is None:
                return None
            if results[-1]:
                raise ValidationError(messages[results[-1] - 1])
            return results[0] if len(results) == 2 else results[:-1]

        return call


class WatchedOnGpu(Watched):
    """If the caller waits for a result, the number travels with that. Otherwise it stays on the device."""

    _device: Any

    def __call__(self, operands: tuple[Any, ...]) -> None:
        if any(isinstance(result, np.ndarray) for result in operands[self._inputs :]):
            return super().__call__(operands)
        with self._device.lock:
            word = self._device.faults.word(self._messages)
            return self._run_with(operands, word, word)
