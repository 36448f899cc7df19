"""Times libraries against each other: each in a process of its own, in alternating rounds."""

import multiprocessing
import os
import statistics
import time

import numpy as np
from libraries import NotApplicable

ROUNDS = 5
ROUND_SECONDS = 0.2
SETTLE_SECONDS = 0.1  # for the last library's threads to stop spinning


def median_seconds(call, seconds=ROUND_SECONDS):
    """Brief calls are timed in batches, so that reading the clock does not count."""
    deadline, calls = time.perf_counter() + seconds / 4, 0
    while time.perf_counter() < deadline:
        call()
        calls += 1
    batch, samples = range(max(int(calls / (seconds / 4) * 50e-6), 1)), []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(samples) < 3:
        for _ in batch:
            call()
        samples.append((time.perf_counter() - start) / len(batch))
    return statistics.median(samples)


def _serve(connection):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the peers' logs
    call = None
    while True:
        request = connection.recv()
        if isinstance(request, float):
            connection.send(median_seconds(call, request))
            continue
        try:
            call = request()
            results = call()
            connection.send(
                [np.asarray(one) for one in (results if isinstance(results, tuple | list) else [results])]
            )
        except NotApplicable:
            connection.send(None)
        except Exception as error:
            connection.send(f"{type(error).__name__}: {str(error).strip()[:200]}")


class Race:
    def __init__(self, rounds=ROUNDS, seconds=ROUND_SECONDS):
        self.rounds, self.seconds = rounds, seconds
        self._workers = {}

    def _ask(self, library, request):
        if library not in self._workers:
            ours, theirs = multiprocessing.Pipe()
            multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs,), daemon=True).start()
            theirs.close()
            self._workers[library] = ours
        self._workers[library].send(request)
        return self._workers[library].recv()

    def run(self, entrants, agree, oracle=None):
        """Median seconds for each library. `entrants` maps names to picklable functions that build the call.

        `oracle` builds the reference, or else the first peer does. Kernlet must `agree` with it; a peer that
        does not is still timed, and named.
        """
        results = {library: self._ask(library, build) for library, build in entrants.items()}
        for library, result in results.items():
            if isinstance(result, str):
                print(f"  ({library} failed: {result})")
        results = {library: result for library, result in results.items() if isinstance(result, list)}
        reference = next(result for library, result in results.items() if library != "kernlet")
        reference = self._ask("oracle", oracle) if oracle else reference
        wrong = [library for library, result in results.items() if not agree(result, reference)]
        if "kernlet" in wrong or "kernlet" not in results:
            raise SystemExit("Kernlet's result is not the reference's")
        if wrong:
            print(f"  ({', '.join(wrong)}: another result than the reference)")
        rounds = {library: [] for library in results}
        for _ in range(self.rounds):
            for library, times in rounds.items():
                time.sleep(SETTLE_SECONDS)
                times.append(self._ask(library, self.seconds))
        return {library: statistics.median(times) for library, times in rounds.items()}


def within(relative, steps):
    """Floats agree to a share of the largest one, and integers to a number of steps."""

    def agree(results, references):
        return len(results) == len(references) and all(
            result.size == reference.size
            and np.abs(result.reshape(reference.shape).astype(float) - reference).max()
            <= (relative * np.abs(reference).max() if reference.dtype.kind == "f" else steps)
            for result, reference in zip(results, references, strict=True)
        )

    return agree


def report(name, times, note=""):
    """Prints a row, and gives the fastest peer's time over ours."""
    ours, peers = (
        times["kernlet"],
        {library: taken for library, taken in times.items() if library != "kernlet"},
    )
    ratio = min(peers.values()) / ours
    others = ", ".join(
        f"{library} {taken * 1e6:.4g}" if taken < 1e-3 else f"{library} {taken * 1e6:.0f}"
        for library, taken in sorted(peers.items(), key=lambda item: item[1])
    )
    print(f"{name:46} {ours * 1e6:10.1f} us {ratio:5.2f}x {note} ({others})", flush=True)
    return ratio


def summarise(ratios):
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x")
