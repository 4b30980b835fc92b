"""`bench` and `preview` take a torch Dataset."""

import re
import sys

import numpy as np
import pytest
from PIL import Image

from ffcv_bridge.cli import main
from ffcv_bridge.cli.diagnostics.picture import GAP, HEADER, SIDE

SOURCE = """
import os
import torch
import torchvision.transforms as T
from PIL import Image
from support.torch_loading import Mapped, open_photos
from support.tracing import is_lazy

steps = T.Compose([T.RandomResizedCrop(32), T.ToTensor(), T.Normalize([0.5] * 3, [0.2] * 3)])
photos = open_photos(lambda image: {"image": steps(image), "name": "photo"})
ragged = open_photos(T.ToTensor())
loader = torch.utils.data.DataLoader(ragged, 2, collate_fn=list)
unseeded = Mapped(range(9), lambda _: os.urandom(8))
telling = open_photos(lambda image: 0.5 * is_lazy(image.copy()))
orange = Mapped([(200, 100, 0)], lambda rgb: (steps(Image.new("RGB", (40, 40), rgb)), torch.eye(4)))
numbers = Mapped([1], int)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield photos[0]


stream = Stream()
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "own_data.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        status = main(arguments)
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("photos", "the same batches"),
        ("loader", "the same batches"),
        ("stream", "the same batches"),
        ("unseeded", "none can be compared"),
        ("telling", "same seed, values differ by up to 0.5"),
    ],
)
def test_bench_gives_both_rates_and_compares_the_batches(run, name, verdict):
    options = "--batch-size", "2", "--workers", "1", "--seconds", "0"

    status, output = run("bench", f"own_data.py:{name}", *options)

    assert status == 0, output
    assert re.search(r"plain +[\d,]+\n +compiled +[\d,]+ +\([\d.]+x\)", output)
    assert verdict in output


@pytest.mark.parametrize(("name", "rows", "columns"), [("orange", 1, 5), ("stream", 6, 1)])
def test_preview_shows_the_images(run, name, rows, columns):
    assert run("preview", f"own_data.py:{name}")[0] == 0

    picture = Image.open("preview.png")
    assert picture.size == (columns * (SIDE + GAP) + GAP, rows * (SIDE + HEADER) + HEADER)
    assert np.array_equal(picture.getpixel((50, 50)), (200, 100, 0)) == (name == "orange")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["bench", "own_data.py:ragged"],
            "(equal size|resize storage).*collate_fn",
        ),
        (["bench", "own_data.py:steps"], "is a Compose, not a Dataset"),
        (["bench", "train.beton"], "no pipeline follows it"),
        (["bench", "train.beton", "own_data.py:steps"], "train.beton"),
        (["preview", "own_data.py:numbers"], "holds no image"),
    ],
)
def test_errors_name_the_cause(run, arguments, message):
    status, output = run(*arguments)

    assert status == 1
    assert re.fullmatch(f"Error: .*{message}.*\n", output)
