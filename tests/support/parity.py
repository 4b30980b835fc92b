"""Measures how far kernels are from their libraries. Run it to print the table in the docs."""

from collections import defaultdict
from functools import cache

import numpy as np
import skimage.data

from ffcv_bridge.adapters.calling.calls import CallFailed
from ffcv_bridge.adapters.calling.describing import describe
from ffcv_bridge.adapters.parity.transforms import ParityCheck
from ffcv_bridge.compiler.ir.descriptions import Branching
from ffcv_bridge.compiler.ir.spec import InputSpec
from support.catalogue import CATALOGUE

COLUMNS = {"pil": "PIL", "uint8": "uint8 tensors", "float": "float tensors", "array": "Arrays"}


@cache
def list_images(form, channels):
    """Photos, noise, a flat image, and some that are smaller than any crop.

    One of the float images has values outside 0..1.
    """
    random = np.random.default_rng(0)
    images = [skimage.data.astronaut()[:390:3, 100:400:3], skimage.data.chelsea()[::7, ::5]]
    images += [
        random.integers(0, 256, (*size, 3), np.uint8)
        for size in [(64, 64), (37, 53), (17, 9), (7, 40)]
    ]
    images.append(np.full((25, 22, 3), 200, np.uint8))
    images = [np.ascontiguousarray(image[:, :, :channels]) for image in images]
    if form != "float":
        return images
    return [*(image / np.float32(255) for image in images), images[3] / np.float32(160) - 0.3]


def make_check(transform, form, channels=3, is_mask=False):
    kind = {"pil": "pil", "array": "numpy"}.get(form, "tensor")
    given = InputSpec(kind, "float32" if form == "float" else "uint8", channels, is_mask=is_mask)
    return ParityCheck(describe(transform, given))


def measure(case, channels=3, is_mask=False):
    """Yield the differences, in units of 1/255, for each image and set of parameters."""
    check = make_check(case.make(), case.form, channels, is_mask)
    first = next(iter(check.described.reading), None)
    options = len(first.branches) if isinstance(first, Branching) else 0
    for number, image in enumerate(list_images(case.form, channels)):
        count = max(4, options) * (2 if number == 0 else 1)
        for quantile in (np.arange(count) + (number + 1) * 0.61803 % 1) / count:
            try:
                expected = check.run_library(image, float(quantile))
            except CallFailed:
                assert number > 0, "only small images may be refused"
                continue
            actual = check.run_kernels(image, quantile)
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            scale = 255 if case.form == "float" else 1
            yield np.abs(actual.numpy().astype(float) - expected.numpy()).ravel() * scale


def print_table():
    cells = defaultdict(list)
    for case in CATALOGUE:
        differences = np.concatenate(list(measure(case)))
        is_outlier = differences > case.levels
        cells[case.group, case.form].append((differences[~is_outlier].max(), is_outlier.mean()))
    print(f"| Transforms | {' | '.join(COLUMNS.values())} |\n{'|---' * 5}|")
    for group in dict.fromkeys(case.group for case in CATALOGUE):
        texts = []
        for form in COLUMNS:
            worst, strays = np.max(cells[group, form] or [[np.nan, 0]], axis=0)
            texts.append(f"{worst:.1g}".replace("nan", "") + f" ({strays:.2%} ties)" * bool(strays))
        print(f"| {group} | {' | '.join(texts)} |")


if __name__ == "__main__":
    print_table()
