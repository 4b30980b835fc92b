"""Runs every route that needs no FFCV in the current folder, and prints digests of the results."""

import contextlib
import hashlib
import io
import json
import random
import sys
from pathlib import Path

import numpy as np
import torch
import torchvision.transforms as T
from PIL import Image, ImageOps
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import ffcv_bridge
from ffcv_bridge import Dataset, Decode, Loader, wrap, write
from ffcv_bridge.cli import main

COUNT = 24
CROP = T.Compose([T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.ToTensor()])


def posterize(image):
    return ImageOps.posterize(image, random.randint(1, 7))


def digest(value):
    if isinstance(value, tuple | list):
        return digest(" ".join(map(digest, value)))
    if isinstance(value, torch.Tensor | np.ndarray):
        value = type(value), value.dtype, value.shape, np.asarray(value).tobytes()
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def make_records():
    generator = np.random.default_rng(0)
    for number in range(COUNT):
        pixels = generator.integers(0, 256, (40, 56, 3), np.uint8)
        path = Path("photos", "ab"[number % 2], f"{number}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, progressive=number % 3 == 0)
        yield {
            "image": path,
            "label": number,
            "weight": number / 2,
            "vector": generator.random(3),
            "caption": f"photo {number}",
            "mask": Image.fromarray(pixels[..., 0]),
        }


def load(pipelines, **options):
    with Loader("records.beton", 4, 2, seed=1, pipelines=pipelines, **options) as loader:
        return digest([list(loader), list(loader), loader.state_dict()])


def run(command):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(command.split()) == 0, command
    return output.getvalue()


def run_routes():
    write(list(make_records()), "records.beton")
    pipelines = {"image": [CROP], "label": [Decode()], "caption": [Decode()], "mask": [Decode()]}
    results = {name: load(pipelines, order=name) for name in ("random", "quasi_random")}
    results["default pipelines"] = load({})
    steps = [wrap(posterize, input="pil", compile=False), CROP]
    results["workers"] = load(pipelines | {"image": steps}, shuffle=True, device="cpu")

    run("write photos folder.beton")
    datasets = {
        "Dataset": Dataset("folder.beton", CROP),
        "compile(dataset)": ffcv_bridge.compile(ImageFolder("photos", CROP)),
    }
    for name, dataset in datasets.items():
        torch.manual_seed(0)
        results[name] = digest(list(DataLoader(dataset, 4, shuffle=True, num_workers=1)))
    results["compile"] = digest(ffcv_bridge.compile(CROP)(Image.open("photos/a/0.jpg")))

    Path("steps.py").write_text("import torchvision.transforms as T\ncrop = T.RandomCrop(24)")
    run("index folder.beton")
    run("preview folder.beton steps.py:crop")
    results["inspect"] = run("inspect records.beton --verify")
    assert "DataLoader" in run("bench folder.beton steps.py:crop --seconds 0")
    files = (path for path in Path().iterdir() if path.is_file())
    return results | {path.name: digest(path.read_bytes()) for path in files}


if __name__ == "__main__":
    print(json.dumps(run_routes() | {"FFCV": bool(sys.modules.get("ffcv"))}))
