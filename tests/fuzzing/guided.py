"""Lets atheris steer the changes by the branches of the readers: `guided FORMAT FOLDER -runs=1000`."""

import sys
import warnings
from contextlib import suppress
from pathlib import Path
from random import Random

import atheris

kind, folder, *flags = sys.argv[1:]
with atheris.instrument_imports(include=["kernlet"]):
    import kernlet as kl

    __import__(f"kernlet.formats.{kind}")
from fuzzing import corpus, mutations, trying  # noqa: E402


def attempt(data):
    with suppress(kl.Error):
        trying.read(data)


def mutated(data, most, seed):
    random = Random(seed)
    if random.random() < 0.3 or (
        kind == "tflite" and data not in intact
    ):  # the schema's parser trusts counts
        return atheris.Mutate(data, most)
    return mutations.mutated(data, kind, random)[:most]


warnings.simplefilter("ignore")
intact = set(corpus.models(kind, folder))
(found := Path(folder, f"{kind}-guided")).mkdir(exist_ok=True)
limits = ["-timeout=60", "-rss_limit_mb=4096", "-malloc_limit_mb=0", f"-artifact_prefix={folder}/"]
atheris.Setup(
    [sys.argv[0], str(found), str(Path(folder, kind)), *limits, *flags], attempt, custom_mutator=mutated
)
atheris.Fuzz()
