"""Races libraries, checks their results, and prints the ratios."""

import statistics

import numpy as np

from kernlet.measure.race import ROUND_SECONDS, ROUNDS, Workers, median_seconds


class Race:
    def __init__(self, rounds=ROUNDS, seconds=ROUND_SECONDS):
        self.rounds, self.seconds = rounds, seconds
        self._workers = Workers()

    def run(self, entrants, agree, oracle=None):
        """Median seconds for each library. `entrants` maps names to picklable functions that build the call.

        `oracle` builds the reference, or else the first peer does. Kernlet must `agree` with it; a peer that
        does not is still timed, and named.
        """
        results = {library: self._workers.enter(library, build) for library, build in entrants.items()}
        for library, result in results.items():
            if isinstance(result, str):
                print(f"  ({library} failed: {result})")
        results = {library: result for library, result in results.items() if isinstance(result, list)}
        reference = next(result for library, result in results.items() if library != "kernlet")
        reference = self._workers.enter("oracle", oracle) if oracle else reference
        wrong = [library for library, result in results.items() if not agree(result, reference)]
        if "kernlet" in wrong or "kernlet" not in results:
            raise SystemExit("Kernlet's result is not the reference's")
        if wrong:
            print(f"  ({', '.join(wrong)}: another result than the reference)")
        rounds = {library: [] for library in results}
        for library, taken in self._workers.rounds(results, median_seconds, self.rounds, self.seconds):
            rounds[library].append(taken)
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
