"""Names what a photograph shows, with MobileNetV2 built from Kernlet's operators."""

import argparse
import json
import sys
import time
from importlib.resources import files
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import kernlet as kl

# For each stage of inverted residuals: how many blocks it has, and the stride of the first.
STAGES = [(2, 2), (3, 2), (4, 2), (3, 1), (3, 2), (1, 1)]
MEAN = np.float32([123.675, 116.28, 103.53])
DEVIATION = np.float32([58.395, 57.12, 57.375])


def mobilenet_v2(pixels, weights):
    """From uint8 pictures of shape (batch, 224, 224, 3) to the probabilities of ImageNet's classes."""

    def layer(x, conv, norm, activation=None, stride=1):
        # The file has PyTorch's layout; the pictures have their channels last.
        kernel = weights[f"{conv}.weight"].transpose(0, 2, 3, 1)
        groups = x.shape[-1] // kernel.shape[-1]
        x = kl.conv2d(x, kernel, stride=stride, padding=kernel.shape[1] // 2, groups=groups, layout="NHWC")
        parts = (weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        x = kl.batch_norm(x, *parts, layout="NHWC")
        return activation(x) if activation else x

    def inverted_residual(x, name, stride):
        y = layer(x, f"{name}.conv_pw", f"{name}.bn1", kl.relu6)
        y = layer(y, f"{name}.conv_dw", f"{name}.bn2", kl.relu6, stride)
        y = layer(y, f"{name}.conv_pwl", f"{name}.bn3")
        return x + y if x.shape == y.shape else y

    x = (kl.astype(pixels, "float32") - MEAN) / DEVIATION
    x = layer(x, "conv_stem", "bn1", kl.relu6, stride=2)
    x = layer(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1", kl.relu6)
    x = layer(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2")
    for stage, (blocks, stride) in enumerate(STAGES, start=1):
        for block in range(blocks):
            x = inverted_residual(x, f"blocks.{stage}.{block}", stride if block == 0 else 1)
    x = kl.mean(layer(x, "conv_head", "bn2", kl.relu6), axis=(1, 2))
    return kl.softmax(kl.linear(x, weights["classifier.weight"], weights["classifier.bias"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    cat = files("skimage") / "data" / "chelsea.png"
    parser.add_argument("image", nargs="?", type=Path, default=cat, help="by default, scikit-image's cat")
    parser.add_argument("--device", default="cpu", help="cpu, opencl, gles or cuda")
    arguments = parser.parse_args()

    picture = ImageOps.exif_transpose(Image.open(arguments.image)).convert("RGB")
    pixels = np.asarray(ImageOps.fit(picture, (224, 224)))[None]
    weights = load_file(hf_hub_download("timm/mobilenetv2_100.ra_in1k", "model.safetensors"))
    # The weights come without the names of the classes. This model has the same classes, and lists them.
    names = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())["id2label"]

    info = kl.TensorInfo(pixels.shape, "uint8")
    program = kl.configure(lambda x: mobilenet_v2(x, weights), info, device=arguments.device)
    program(pixels)  # the first run also sets up memory and threads
    start = time.perf_counter()
    (probabilities,) = program(pixels)
    milliseconds = 1000 * (time.perf_counter() - start)

    for best in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[best]:6.1%}  {names[str(best)]}")
    print(f"\n{arguments.image.name}: {milliseconds:.1f} ms on {program.device.name}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, kl.Error) as error:
        sys.exit(str(error))
