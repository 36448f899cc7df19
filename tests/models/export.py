"""Download the large models and write them as ONNX files into build/models/.

Run it in an environment that has requirements.txt: `python export.py [name ...]`. A model whose
file exists is skipped.
"""

import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.transformers import optimizer

FOLDER = Path(__file__).resolve().parents[2] / "build" / "models"
IMAGE = (1, 3, 224, 224)
CLASSIFIERS = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "mobilenetv3_large": "mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
}


class Fields(torch.nn.Module):
    """A transformers model that gives a tuple of the named fields of its result."""

    def __init__(self, model: torch.nn.Module, fields: list[str]) -> None:
        super().__init__()
        self.model, self.fields = model, fields

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(x)
        return tuple(result[field] for field in self.fields)


def export(model: torch.nn.Module, shape: tuple[int, ...], outputs: list[str], path: Path, **options) -> None:
    example = (torch.zeros(shape),)
    torch.onnx.export(
        model.eval(),
        example,
        path,
        input_names=["input"],
        output_names=outputs,
        external_data=False,
        **options,
    )


def classifier(name: str, path: Path) -> None:
    export(timm.create_model(name, pretrained=True), IMAGE, ["logits"], path)


def open_classifier(name: str, path: Path) -> None:
    """With the batch and the image's size left open."""
    sizes = {"dynamic_shapes": ({0: "batch", 2: "height", 3: "width"},)}
    export(timm.create_model(name, pretrained=True), (2, *IMAGE[1:]), ["logits"], path, **sizes)


def download(repository: str, file: str, path: Path) -> None:
    shutil.copyfile(hf_hub_download(repository, file), path)


def vit(path: Path) -> None:
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    export(Fields(model, ["logits"]), IMAGE, ["logits"], path)


def detr(path: Path) -> None:
    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    outputs = ["logits", "pred_boxes"]
    export(Fields(model, outputs), (1, 3, 320, 416), outputs, path)


def whisper_encoder(path: Path) -> None:
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    export(Fields(model, ["last_hidden_state"]), (1, 80, 3000), ["last_hidden_state"], path)


class Decoder(torch.nn.Module):
    """A language model's step, with its key-value cache as plain tensors."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens, mask, positions, past) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        result = self.model(tokens, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def gpt2(path: Path) -> None:
    """With the inputs and outputs that Hugging Face's exporter gives a decoder."""
    model = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
    config = model.config
    names = [f"{layer}.{part}" for layer in range(config.n_layer) for part in ("key", "value")]
    past = [torch.zeros(2, config.n_head, 5, config.n_embd // config.n_head) for _ in names]
    tokens, mask, positions = (torch.ones(2, length, dtype=torch.int64) for length in (3, 8, 3))
    new, old = {0: "batch", 1: "length"}, {0: "batch", 2: "past_length"}
    torch.onnx.export(
        Decoder(model).eval(),
        (tokens, mask, positions, past),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{n}" for n in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=(new, {0: "batch", 1: "total_length"}, new, [old] * len(names)),
        external_data=False,
    )


class Calibration(quantization.CalibrationDataReader):
    """Smooth random pictures: the tests compare runtimes, so the ranges need only be plausible."""

    def __init__(self) -> None:
        coarse = np.random.default_rng(0).normal(size=(8, 1, 3, 14, 14)).astype("float32")
        self.feeds = ({"input": picture.repeat(16, -1).repeat(16, -2)} for picture in coarse)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def quantized_resnet(form: quantization.QuantFormat, path: Path) -> None:
    """With a scale for each channel, dead channels get biases that overflow ONNX Runtime's QLinearConv."""
    quantization.quantize_static(
        fetch("resnet18"),
        path,
        Calibration(),
        quant_format=form,
        per_channel=form == quantization.QuantFormat.QDQ,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )


def fused_minilm(path: Path) -> None:
    """As ONNX Runtime's optimiser writes it, and as fastembed ships such models."""
    optimizer.optimize_model(str(fetch("minilm")), "bert", 12, 384, opt_level=1).save_model_to_file(str(path))


WRITERS: dict[str, Callable[[Path], None]] = {
    "minilm": partial(download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm_quantized": partial(download, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    **{name: partial(classifier, source) for name, source in CLASSIFIERS.items()},
    **{f"{name}_open": partial(open_classifier, source) for name, source in CLASSIFIERS.items()},
    "resnet18_qdq": partial(quantized_resnet, quantization.QuantFormat.QDQ),
    "resnet18_qoperator": partial(quantized_resnet, quantization.QuantFormat.QOperator),
    "vit": vit,
    "detr": detr,
    "whisper_encoder": whisper_encoder,
    # In folders of their own, which the benchmark of all models leaves out.
    "fused/minilm": fused_minilm,
    "generators/gpt2": gpt2,
    "generators/piper": partial(
        download, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ),
}


def fetch(name: str) -> Path:
    """The model's file, written first if it is missing."""
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # A file appears only when it is whole, so an interrupted run leaves nothing to be skipped.
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            WRITERS[name](Path(scratch) / path.name)
            (Path(scratch) / path.name).rename(path)
    return path


if __name__ == "__main__":
    for model_name in sys.argv[1:] or WRITERS:
        print(fetch(model_name), flush=True)
