"""Tries a range of seeds on every core, in child processes, so that a crash or a hang is a result too."""

import faulthandler
import multiprocessing
import os
import signal
import time
from multiprocessing.connection import wait

_BATCH = 200  # seeds for one child; drivers keep memory for each kernel that they have compiled


def cores():
    return len(os.sched_getaffinity(0))


def _child(attempt, seeds, pipe, seconds):
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)  # shows where it hangs, then ends the process
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        signal.alarm(30 * seconds)  # a deadlock takes no processor time
        pipe.send(attempt(seed))


def outcomes(attempt, seeds, workers, seconds, minutes=None):
    """Each seed with what `attempt` gave, or with the text "ended by" a signal.

    One may take `seconds` of processor time. After `minutes` it stops early.
    """
    context, deadline = multiprocessing.get_context("fork"), time.monotonic() + 60 * (minutes or 1e9)
    size = max(min(_BATCH, len(seeds) // workers), 1)
    waiting, running = [list(seeds[at : at + size]) for at in range(0, len(seeds), size)], {}
    while (waiting or running) and time.monotonic() < deadline:
        while waiting and len(running) < workers:
            batch, (reading, writing) = waiting.pop(0), context.Pipe(duplex=False)
            child = context.Process(target=_child, args=(attempt, batch, writing, seconds), daemon=True)
            child.start()
            writing.close()
            running[reading] = child, batch
        for pipe in wait(running):
            child, batch = running[pipe]
            try:
                outcome = pipe.recv()
            except EOFError:
                del running[pipe]
                child.join()
                if not batch:
                    continue
                outcome = f"ended by {signal.strsignal(-child.exitcode) if child.exitcode < 0 else 'an exit'}"
                waiting[:0] = [batch[1:]] if batch[1:] else []
            yield batch.pop(0), outcome
    for child, _ in running.values():
        child.kill()
