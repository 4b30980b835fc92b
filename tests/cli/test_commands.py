"""The command line, run as a user would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support.datasets import encode
from support.releases import KEYPOINTS_IN_V2
from support.scenes import DAMAGED

from ffcv_bridge import write
from ffcv_bridge.cli import main
from ffcv_bridge.cli.diagnostics.picture import GAP, HEADER, SIDE

COMMAND = Path(sys.executable).with_name("ffcv-bridge")
RECIPES = """
import time
import albumentations as A, numpy as np, timm.data, torchvision.transforms as T
from albumentations.pytorch import ToTensorV2
from ffcv import transforms as F
from ffcv.fields.decoders import CenterCropRGBImageDecoder
from torchvision.transforms import v2
from ffcv_bridge import Joint, Views

MEAN, STD = np.array([0.5, 0.4, 0.3]), np.array([0.2, 0.3, 0.1])
vision = T.Compose([T.ToTensor(), T.Normalize(MEAN, STD)])
albu = A.Compose([A.Normalize(tuple(MEAN), tuple(STD)), ToTensorV2()])
stock = {"image": [F.NormalizeImage(255 * MEAN, 255 * STD, np.float16)]}
views = Views(albu, T.ToTensor())
mix = Joint(timm.data.Mixup(prob=0, num_classes=100))
scene = Joint(A.Compose([A.Resize(96, 96)], A.BboxParams("pascal_voc"), A.KeypointParams("xy")))
scene_v2 = Joint(v2.Resize((96, 96)))
cropped = [CenterCropRGBImageDecoder((8, 8), 1)]

def detect(image, notes):
    import torch
    x, y, w, h = notes[0]["bbox"]
    masks = torch.zeros(2, 96, 96, dtype=torch.uint8)
    masks[1, 80:] = 1
    return image, {"boxes": torch.tensor([[x + w / 2, y + h / 2, w, h]]) / 96, "masks": masks}

detection = Joint(detect)

def forgetful():
    pass

def dawdle(image):
    time.sleep(0.004)
    return image

inner = T.Compose([T.RandomResizedCrop(16), T.ElasticTransform(1.0, 1.0), T.ToTensor()])

def own(image):
    return inner(dawdle(image))

def own_code():
    return [own]

def slow():
    return [T.RandomResizedCrop(16), T.RandomApply([dawdle]), T.Pad(-1), F.Cutout(2)]
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("recipes.py").write_text(RECIPES)
    Path("broken.py").write_text("\n1 / 0")

    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return "".join(capsys.readouterr())

    yield run
    sys.modules.pop("recipes", None)


def read_tiles(path="preview.png"):
    sheet = np.array(Image.open(path)).astype(int)
    pitch = SIDE + GAP
    tops = range(HEADER, len(sheet), SIDE + HEADER)
    lefts = range(GAP, sheet.shape[1], pitch)
    return np.array([[sheet[y : y + SIDE, x : x + SIDE] for x in lefts] for y in tops])


def run_alone(*arguments, folder, **environment):
    options = {"cwd": folder, "env": os.environ | environment, "timeout": 220}
    return subprocess.run(arguments, capture_output=True, text=True, **options)


def test_write_and_inspect(data, run):
    for number, name in enumerate(["cats/a.jpg", "cats/b.jpg", "dogs/a.jpg"]):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_bytes(encode(data.small.images[number]))
    Path("in/dogs/bad.jpg").touch()

    assert "--skip-unreadable" in run("write", "in", "out.beton", status=1)
    written = run("write", "in", "out.beton", "--skip-unreadable", "--max-side", 16, "--raw")
    shown = run("inspect", "out.beton", "--verify")

    assert re.search(r"(?s)Wrote 3 images.*left out: 1\..*bad\.jpg", written)
    for expected in ("3 samples", "cats, dogs", "0 JPEG, 3 raw; height 16", "0 to 1", ": 0 of 3"):
        assert expected in shown


def test_inspect_shows_what_each_field_holds(run):
    image = Image.new("RGB", (5, 4))
    mask = Image.new("I;16", (5, 4))
    records = [(image, mask, np.ones((n, 4, 5), bool), "Zoë", np.ones(2)) for n in (3, 0)]
    write(records, "out.beton", fields=["image", "mask", "stack", "caption", "pair"])

    shown = run("inspect", "out.beton", "--verify")

    for expected in ("mode I;16, height 4", "bool of shape (3, 4, 5)", '"Zoë"', "shape (2,)"):
        assert expected in shown


def test_inspect_gives_the_range_of_the_numbers_that_are_not_missing(run):
    write([{"age": age} for age in (1, None, 3)], "out.beton")

    assert "1 to 3" in run("inspect", "out.beton")


def test_inspect_finds_a_damaged_array_file_without_an_index(run):
    write([{"boxes": np.ones((count, 4))} for count in (0, 1, 2)], "out.beton")
    Path("out.beton.index").unlink()
    before, _, after = Path("out.beton").read_bytes().rpartition(b"NUMPY")
    Path("out.beton").write_bytes(before + b"?????" + after)

    assert "Sample 2 of" in run("inspect", "out.beton", "--verify", status=1)


@pytest.mark.parametrize(
    ("labels", "caption"),
    [
        (["cat", "ant"], "ant"),
        (["a", "café"], "cafe"),
        (["a", "猫"], "class 1 (?)"),
        (np.float32([[0, 0, 1], [1, 1, 0]]), "a, b"),
    ],
)
def test_preview_shows_each_rows_index_and_class(run, labels, caption):
    write([(Image.new("RGB", (8, 8)), label) for label in labels], "out.beton")
    if not Path("out.classes.json").exists():
        Path("out.classes.json").write_text('["a", "b", "c"]')

    run("preview", "out.beton", "recipes.py:vision", "--draws", 1)

    sheet = Image.open("preview.png")
    expected = Image.new("RGB", (sheet.width, HEADER), "white")
    ImageDraw.Draw(expected).text((GAP, 1), f"sample 1: {caption}", "black")
    np.testing.assert_array_equal(np.array(sheet)[-HEADER:], expected)


def test_inspect_names_every_damaged_sample(data, run):
    content = bytearray(Path(data.small_jpeg.path).read_bytes())
    for index in (3, 77):
        start = content.index(encode(data.small.images[index]))
        content[start : start + 20] = bytes(20)
    Path("bad.beton").write_bytes(content)

    for path, expected in (("bad.beton", [3, 77]), (data.files.damaged, list(DAMAGED))):
        output = run("inspect", path, "--verify", status=1)
        assert list(map(int, re.findall(r"Sample (\d+) of", output))) == expected
    assert "JSONField" in run("inspect", data.scenes, "--verify")


@pytest.mark.parametrize(
    ("name", "columns"), [("vision", 3), ("albu", 3), ("stock", 3), ("views", 5), ("mix", 3)]
)
def test_preview_undoes_normalisation(data, run, name, columns):
    run("preview", data.small.path, f"recipes.py:{name}", "--samples", 4, "--draws", 2)

    tiles = read_tiles()
    assert tiles.shape[:2] == (4, columns)
    assert np.abs(tiles - tiles[:, :1]).max() <= 1 < tiles.std(axis=(2, 3, 4)).min()


@pytest.mark.parametrize("name", ["scene", pytest.param("scene_v2", marks=KEYPOINTS_IN_V2)])
def test_preview_draws_masks_boxes_and_keypoints(data, run, name):
    run("preview", data.scenes, f"recipes:{name}", "--samples", 12, "--draws", 1)

    original, drawn = read_tiles()[4]  # It has one box, at 4, 6, 24, 30 in 91 x 60 pixels.
    for tile, scale in ((original, [SIDE / 91] * 2), (drawn, [SIDE / 91, SIDE / 60])):
        rows, columns = np.nonzero((tile == (255, 255, 0)).all(axis=2))
        corners = np.array([4, 6, 24, 30]) * (scale * 2)
        assert [columns.min(), rows.min(), rows.max()] == pytest.approx(corners[[0, 1, 3]], abs=2)
        assert tile[round(18 * scale[1]), round(14 * scale[0])].tolist() == [0, 255, 255]
        assert np.ptp(tile[round(26 * scale[1]), round(20 * scale[0])]) > 50  # The image is grey.


def test_preview_draws_whole_targets(run):
    notes = [{"bbox": [10, 20, 30, 40], "category_id": 1}]
    write([(Image.new("RGB", (96, 96)), notes)] * 2, "out.beton")

    assert "Warning" not in run("preview", "out.beton", "recipes:detection", "--draws", 1)

    original, drawn = read_tiles()[0]
    for tile in (original, drawn):
        rows, columns = np.nonzero((tile == (255, 255, 0)).all(axis=2))
        corners = [columns.min(), rows.min(), columns.max(), rows.max()]
        assert corners == pytest.approx([20, 40, 80, 120], abs=1)
    assert (original[170].any(), drawn[170].any()) == (False, True)


@pytest.mark.slow
def test_bench_names_the_costliest_step_that_is_not_compiled(data, run):
    output = run("bench", data.small.path, "recipes.py:slow", "--seconds", 0, "--batch-size", 16)

    assert re.search(r"RandomResizedCrop +compiled +\d", output)
    assert re.search(r"not compiled is dawdle \(\d+%\): there is no kernel for it", output)
    assert re.search(
        r"ffcv_bridge +[\d,]+ +\([\d.]+x\)\n +DataLoader +[\d,]+\n.*out Cutout", output
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("always:.*index is not used")
def test_bench_reports_a_bad_index_once(run):
    write([np.zeros((8, 8, 3), np.uint8)], "a.beton")
    Path("a.beton.index").write_text("junk")

    output = run("bench", "a.beton", "recipes.py:cropped", "--seconds", 0, "--batch-size", 1)

    assert output.count("a.beton.index is not used") == 1


@pytest.mark.slow
def test_bench_times_the_transforms_inside_your_own_code(data, run):
    output = run("bench", data.small.path, "recipes.py:own_code", "--seconds", 0, "--batch-size", 8)

    rows = re.findall(r"(\w+) +(compiled|python) +([\d,.]+)", output)
    times = {(name, runs): float(time.replace(",", "")) for name, runs, time in rows}
    inner = ("RandomResizedCrop", "compiled"), ("ToTensor", "compiled"), ("own", "python")
    assert all(times[row] > 0 for row in inner)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("views", "x)"),
        ("mix", "leaves out Mixup"),
        ("scene", "x)"),
        ("cropped", "has no CenterCrop"),
    ],
)
def test_bench_takes_any_pipeline(data, run, name, expected):
    path = data.scenes if name == "scene" else data.small.path

    assert expected in run("bench", path, f"recipes.py:{name}", "--seconds", 0, "--batch-size", 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("wirte", "No such command"),
        ("write .", "Missing argument"),
        ("write . out.beton", "There is no image in"),
        ("write . nowhere/out.beton", "There is no folder nowhere"),
        ("write . out.beton --quality 0", "--quality"),
        ("inspect nothing.beton", "does not exist"),
        ("inspect recipes.py", "not a valid .beton"),
        ("preview DATA recipes.py", "Write file.py:name or module:name"),
        ("preview DATA nothing.py:x", "There is no file nothing.py"),
        ("preview DATA nothing:x", "No module named 'nothing'"),
        ("preview DATA recipes.py:visoin", "It has: MEAN, STD, vision"),
        ("preview DATA recipes.py:MEAN", "cannot be called"),
        ("preview DATA recipes.py:vision -o x.txt", "Cannot save to"),
        ("bench DATA broken.py:x", "ZeroDivisionError: division by zero (line 2 of"),
        ("bench DATA recipes.py:forgetful", "gives None"),
        ("demo .", "There is no image in"),
    ],
)
def test_a_usage_error_prints_one_line(data, run, capsys, arguments, message):
    assert main(arguments.replace("DATA", data.small.path).split()) != 0

    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Error: ")
    assert message in line


def test_help_imports_no_torch(tmp_path):
    result = run_alone(COMMAND, "write", "--help", folder=tmp_path, PYTHONPROFILEIMPORTTIME="1")

    imported = set(re.findall(r"(?m)\| +(\w+)$", result.stderr))
    assert "--max-side" in result.stdout
    assert imported & {"typer", "torch", "numpy", "numba", "ffcv"} == {"typer"}


@pytest.mark.slow
def test_doctor_finds_this_installation_valid(run):
    output = run("doctor")

    assert "its native library decodes" in output
    assert "FAULT" not in output


@pytest.mark.slow
def test_without_libgl_the_doctor_says_what_is_missing_and_the_loader_imports(tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object')")
    importing = sys.executable, "-c", "from ffcv_bridge import Loader, wrap"

    result = run_alone(COMMAND, "doctor", folder=tmp_path, PYTHONPATH=str(tmp_path))

    assert result.returncode == 1
    assert "pip install opencv-python-headless" in result.stdout
    assert run_alone(*importing, folder=tmp_path, PYTHONPATH=str(tmp_path)).returncode == 0


@pytest.mark.slow
def test_the_demo_runs_without_any_transform_library(tmp_path):
    hidden = "torchvision", "albumentations", "timm", "kornia", "skimage"
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import ffcv_bridge.__main__"

    result = run_alone(sys.executable, "-c", code, "demo", "--seconds", "0", folder=tmp_path)

    assert result.returncode == 0, result.stderr
    assert "DataLoader" in result.stdout
    assert read_tiles(tmp_path / "demo.png").shape[:2] == (4, 7)
