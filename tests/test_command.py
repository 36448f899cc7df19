"""The `kernlet` command, from its arguments to what it prints."""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import ExifTags, Image
from processes import python
from tflite_files import Operation, build, fed, record

from kernlet.cli import main

KERNLET = Path(sys.executable).with_name("kernlet")
SHARED = Path(__file__).parents[2] / "shared" / "models"
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
GREYS = PIXELS[..., 0]


class Finished(NamedTuple):
    code: int
    out: list[str]
    errors: list[str]


@pytest.fixture
def kernlet(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with a green picture and a model that names the strongest colour."""
    monkeypatch.chdir(tmp_path)
    mean = Operation(
        "MEAN", [fed(np.zeros((1, 4, 6, 3), np.uint8), 0.5), [1, 2]], None, record("ReducerOptions")
    )
    Path("colours.tflite").write_bytes(build(mean))
    Path("labels.txt").write_text("red\ngreen\nblue\n")
    Image.new("RGB", (9, 5), (10, 200, 30)).save("green.png")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kernlet", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Finished(stop.value.code or 0, *(text.splitlines() for text in capsys.readouterr()))

    return run


def write_echo(shape, dtype="uint8", varying=None, **quant):
    """A model that gives back its input, flattened."""
    x = fed(np.zeros(shape, dtype), fields={"shapeSignature": varying}, **quant)
    Path("echo.tflite").write_bytes(build(Operation("RESHAPE", [x, [-1]])))


@pytest.fixture
def model_input(kernlet):
    """What a model receives for a picture."""

    def received(picture, *options, shape=(1, 4, 6, 3), saving=None, **tensor):
        write_echo(shape, **tensor)
        picture.save("picture.png", **saving or {})
        done = kernlet("run", "echo.tflite", "picture.png", "--save", "out.npz", *options)
        assert done.code == 0, done.errors
        with np.load("out.npz") as saved:
            (flat,) = saved.values()
        return flat

    return received


def assert_received(flat, expected):
    np.testing.assert_allclose(flat, np.ravel(expected), rtol=1e-6)


def test_the_best_class_comes_first(kernlet, device):
    done = kernlet("run", "colours.tflite", "green.png", "--labels", "labels.txt", "--device", device.kind)
    assert (done.code, done.errors) == (0, [])
    assert [line.split() for line in done.out] == [
        ["green", "100.0000", "class", "1"],
        ["blue", "15.0000", "class", "2"],
        ["red", "5.0000", "class", "0"],
    ]


def test_without_labels(kernlet):
    assert kernlet("run", "colours.tflite", "green.png", "--top", 1).out == ["100.0000  class 1"]


@pytest.mark.skipif(not SHARED.is_dir(), reason=f"{SHARED} does not exist")
def test_the_installed_command_names_the_parrot(device):
    model, samples = SHARED / "tf2_mobilenet_v2_1.0_224_ptq.tflite", SHARED / "samples"
    options = "--labels", samples / "imagenet_labels.txt", "--device", device.kind
    done = python(KERNLET, "run", model, samples / "parrot.jpg", *options)
    assert done.stdout.startswith("macaw"), done.stderr


def test_the_whole_picture_is_resized_bilinearly(model_input):
    picture = Image.fromarray(np.tile(PIXELS, (5, 2, 1)))
    assert_received(model_input(picture), picture.resize((6, 4), Image.Resampling.BILINEAR))


CHANNELS_FIRST = {"shape": (1, 3, 4, 6)}
IMAGENET = (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]


@pytest.mark.parametrize(
    ("tensor", "options", "expected"),
    [
        ({}, [], PIXELS),
        ({"shape": (4, 6, 3)}, [], PIXELS),
        ({"shape": (1, 4, 6, 1)}, [], Image.fromarray(PIXELS).convert("L")),
        (CHANNELS_FIRST, [], PIXELS.transpose(2, 0, 1)),
        ({"dtype": "int8", "scale": 0.1}, [], PIXELS.astype(int) - 128),
        ({"dtype": "int16", "scale": 1 / 255}, [], PIXELS),
        ({"dtype": "int32"}, [], PIXELS),
        ({"dtype": "float32"}, [], PIXELS / 255),
        ({"dtype": "float32", **CHANNELS_FIRST}, [], IMAGENET.transpose(2, 0, 1)),
        ({"dtype": "float32"}, ["--std", 1], PIXELS),
        ({"dtype": "float32"}, ["--mean", "1,2,3", "--std", 2], (PIXELS - np.array([1, 2, 3])) / 2),
        (
            {"dtype": "int8", "scale": 0.5, "zero_point": 3},
            ["--mean", 100],
            (2.0 * PIXELS - 197).clip(-128, 127),
        ),
        ({"shape": (1, 1, 1, 3), "varying": [-1, -1, -1, 3]}, [], PIXELS),
    ],
)
def test_pixels_are_stored_as_the_model_wants(model_input, tensor, options, expected):
    assert_received(model_input(Image.fromarray(PIXELS), *options, **tensor), expected)


def test_size_fills_in_what_the_model_leaves_open(model_input):
    flat = model_input(Image.fromarray(PIXELS), "--size", 5, shape=(1, 1, 1, 3), varying=[1, -1, -1, 3])
    assert flat.size == 5 * 5 * 3


def test_a_photograph_is_turned_upright(model_input):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    assert_received(model_input(Image.fromarray(np.rot90(PIXELS)), saving={"exif": exif}), PIXELS)


@pytest.mark.parametrize(
    "picture",
    [
        Image.fromarray(GREYS),
        Image.fromarray(GREYS).convert("LA"),
        Image.fromarray(GREYS).convert("P"),
        Image.fromarray(GREYS).convert("RGBA"),
        Image.fromarray(GREYS.astype(np.uint16) * 257),
    ],
    ids=lambda picture: picture.mode,
)
def test_other_kinds_of_pixel(model_input, picture):
    assert_received(model_input(picture), np.repeat(GREYS, 3))


def test_what_is_transparent_is_white(model_input):
    assert (model_input(Image.new("RGBA", (6, 4), (9, 9, 9, 0))) == 255).all()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_labels_saved_on_windows(kernlet, encoding):
    Path("labels.txt").write_text("rouge\r\nvert céladon \r\nbleu\r\n\r\n", encoding)
    done = kernlet("run", "colours.tflite", "green.png", "--labels", "labels.txt")
    assert [line.split("  ")[0] for line in done.out] == ["vert céladon", "bleu", "rouge"]


def test_a_background_label_that_the_model_lacks_is_dropped(kernlet):
    Path("labels.txt").write_text("background\nred\ngreen\nblue\n")
    assert kernlet("run", "colours.tflite", "green.png", "--labels", "labels.txt").out[0].startswith("green")


def test_labels_stay_text(kernlet):
    label = "[/bold] :parrot: [red]" + "long " * 40 + "end"
    Path("labels.txt").write_text(f"red\n{label}\nblue\n")
    assert kernlet("run", "colours.tflite", "green.png", "--labels", "labels.txt").out[0].startswith(label)


def test_an_array_may_lack_the_batch_and_be_float64(kernlet):
    write_echo((1, 3), "float32")
    np.save("x.npy", [0.5, 2.5, 1.5])
    assert kernlet("run", "echo.tflite", "x.npy").out[0] == "2.5000  class 1"


def test_other_outputs_are_summarised(kernlet):
    Path("relu.tflite").write_bytes(build(Operation("RELU", [fed(np.zeros((2, 2), np.float32))])))
    np.save("x.npy", [[-1.0, 2.0], [3.0, 4.5]])
    assert kernlet("run", "relu.tflite", "x.npy").out[1].split() == ["t1", "[2,", "2]", "0", "4.5"]
    assert "expected one vector" in kernlet("run", "relu.tflite", "x.npy", "--labels", "labels.txt").errors[0]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("walk", 2, "walk"),
        ("run colours.tflite", 2, "Missing argument"),
        ("run [/missing].tflite green.png", 2, "[/missing].tflite"),
        ("run colours.tflite .", 2, "directory"),
        ("run colours.tflite green.png --labels missing.txt", 2, "missing.txt"),
        ("run colours.tflite green.png --top 0", 2, "--top"),
        ("run colours.tflite green.png --mean 1,nan", 2, "--mean"),
        ("run colours.tflite green.png --std 0.229", 2, "0 to 255"),
        ("run colours.tflite small.npy --mean 1", 2, "for pictures"),
        ("run colours.tflite green.png --mean 1,2", 1, "got 2 numbers for --mean"),
        ("run colours.tflite green.png --device tpu", 1, "'tpu', expected one of cpu"),
        ("run colours.tflite green.png --size 8", 1, "expected uint8[1, 4, 6, 3]"),
        ("run colours.tflite green.png --save missing/out.npz", 1, "cannot write"),
        ("run colours.tflite green.png --labels short.txt", 1, "got 2 labels in short.txt, expected 3"),
        ("run colours.tflite green.png --labels colours.tflite", 1, "colours.tflite"),
        ("run colours.tflite labels.txt", 1, "expected a picture"),
        ("run colours.tflite cut.png", 1, "cannot read cut.png"),
        ("run colours.tflite small.npy", 1, "got uint8[2]"),
        ("run colours.tflite text.npy", 1, "cannot read text.npy"),
        ("run green.png green.png", 1, "expected"),
        ("run echo.tflite green.png", 1, "takes uint8[1, 640]"),
    ],
)
def test_a_mistake_gives_one_line(kernlet, arguments, code, message):
    write_echo((1, 640))
    np.save("small.npy", np.zeros(2, np.uint8))
    Path("text.npy").write_text("1 2 3")
    Path("short.txt").write_text("red\ngreen\n")
    Path("cut.png").write_bytes(Path("green.png").read_bytes()[:50])
    done = kernlet(*arguments.split())
    (line,) = done.errors
    assert (done.code, done.out) == (code, [])
    assert line.startswith("kernlet: ") and message in line


def test_no_arguments_give_help(kernlet):
    assert any("devices" in line for line in kernlet().out)


def test_devices_lists_each_device(kernlet, device):
    assert any(line.startswith(device.kind) and device.name in line for line in kernlet("devices").out)


def test_devices_says_what_to_install(no_drivers):
    done = python(KERNLET, "devices", **no_drivers)
    assert done.returncode == 0, done.stderr
    for advice in ("pocl-opencl-icd", "RUSTICL_ENABLE", "libegl-mesa0"):
        assert advice in done.stdout
