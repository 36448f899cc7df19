"""Classifies the pictures in a folder with Ray Data, on this machine or on a cluster.

The model takes one uint8 picture with its channels last, as TFLite's quantized classifiers do.
"""

import argparse
import io
from pathlib import Path

import numpy as np
import ray
from PIL import Image, ImageOps

import kernlet as kl

SUFFIXES = ["bmp", "jpeg", "jpg", "png", "webp"]


class Classifier:
    """Each actor gets the Program as its recipe, and compiles it for its own processor or finds it cached."""

    def __init__(self, model, labels):
        self.model, self.labels = model, labels
        ((_, self.height, self.width, _),) = (info.shape for info in model.inputs.values())

    def __call__(self, batch):
        return {"path": batch["path"], "label": [self.label(file) for file in batch["bytes"]]}

    def label(self, file):
        try:
            picture = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")
        except OSError:
            return "(cannot be read)"
        pixels = np.asarray(picture.resize((self.width, self.height), Image.Resampling.BILINEAR))
        return self.labels[self.model(pixels[None]).argmax()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("labels", type=Path, help="the names of the classes, one a line")
    parser.add_argument("folder", help="one that every node can read, or a URL such as s3://bucket/photos")
    options = parser.parse_args()

    # Loaded from bytes, the model travels within the Program, so the other nodes need no file.
    model = kl.load(options.model.read_bytes(), threads=1)
    labels = options.labels.read_text("utf-8-sig").splitlines()
    pictures = ray.data.read_binary_files(options.folder, include_paths=True, file_extensions=SUFFIXES)
    results = pictures.map_batches(
        Classifier,
        fn_constructor_args=(model, labels),
        compute=ray.data.ActorPoolStrategy(min_size=1),  # it grows into the free cores
        batch_size=32,
        num_cpus=1,
    )
    for row in results.iter_rows():
        print(row["path"], row["label"], sep="\t")


if __name__ == "__main__":
    main()
