"""`kernlet tune`."""

from __future__ import annotations

import functools
from typing import Annotated

import typer

from kernlet.api.load import load
from kernlet.backends import registry
from kernlet.cli import feeds, options
from kernlet.cli.terminal import as_seconds, note, show_json, show_table
from kernlet.runtime import trials


def tune(
    model: options.Model,
    sample: options.Sample = None,
    seconds: options.Seconds = 60,
    device: Annotated[str | None, typer.Option(help="By default, the first GPU.")] = None,
    threads: options.Threads = None,
    precision: options.Precision = None,
    shape: options.Shapes = None,
    as_json: options.AsJson = False,
) -> None:
    """Search for a model's fastest kernels on a device. Later loads find them in the cache."""
    device = device or next((registry.spec_of(one) for one in registry.devices() if one.is_gpu), "cpu")
    chosen = options.load_options(device, threads, precision, shape)
    before = options.loaded(model, chosen)
    if before.device.kind == "cpu":
        note("the CPU has nothing to search")
    arrays = feeds.sample(before, sample)
    after = load(model, tune=seconds, **chosen)  # with a progress bar of its own
    runs = [functools.partial(program, *arrays) for program in (before, after)]
    trials.warm(after.device, runs[1])
    times = trials.race(runs, min(seconds / 10, 1))
    if as_json:
        show_json({"device": after.device.name, "before_seconds": times[0], "after_seconds": times[1]})
    else:
        show_table([[after.device.name, *map(as_seconds, times)]], ["Device", ">Before", ">After"])
