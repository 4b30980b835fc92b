"""The command-line options and the datasets that all benchmarks share."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.annotated import write_annotated
from benchmarks.photos import read_photos, write_as_published, write_dataset
from benchmarks.recipes import RECIPES


def make_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--photos", type=Path, help="a folder; by default scikit-image's photos")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["basic"])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--samples", type=int, default=2048, help="ten times as many at 32 px")
    return parser


def write_for(recipe, photos, samples, folder, as_published=False):
    """Return the path of the recipe's dataset, writing it first if it does not exist."""
    is_small, is_annotated = RECIPES[recipe].small, bool(RECIPES[recipe].targets)
    kind = "small" if is_small else "annotated" if is_annotated else "photos"
    path = Path(folder, f"{kind}-{samples}.beton")
    if path.exists():
        return path
    if as_published and kind == "photos":
        write_as_published(path, photos, samples)
        return path
    images = read_photos(photos)
    if is_small:
        images = [np.array(Image.fromarray(image).resize((32, 32))) for image in images]
        write_dataset(path, images, 10 * samples, "raw")
    else:
        (write_annotated if is_annotated else write_dataset)(path, images, samples)
    return path
