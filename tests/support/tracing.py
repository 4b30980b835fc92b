"""Shorthands for comparing traced code with the same code on real images."""

import random

import numpy as np
import skimage.data
import torch
from PIL import Image

from ffcv_bridge import compile
from ffcv_bridge.compiler.ir.samples import defer

_CAT = skimage.data.chelsea()


def make_photo(width=61, height=47, mode="RGB"):
    return Image.fromarray(_CAT[80::3, 120::3][:height, :width]).convert(mode)


def assert_equal(actual, expected, tolerance=0):
    """Assert the same structure, types, modes, metadata and values."""
    assert type(actual) is type(expected)
    if isinstance(expected, Image.Image):
        read = lambda it: (it.mode, it.size, it.info, it.getpalette(), it.format)  # noqa: E731
        assert read(actual) == read(expected)
        assert_equal(np.array(actual), np.array(expected), tolerance)
    elif isinstance(expected, np.ndarray | torch.Tensor):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        actual, expected = (np.asarray(each, np.float64) for each in (actual, expected))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
    elif isinstance(expected, dict):
        assert_equal(list(actual.items()), list(expected.items()), tolerance)
    elif isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_equal(one, other, tolerance)
    else:
        assert actual == expected


def assert_invisible(code, make_image=make_photo, tolerance=0):
    """Assert that `code` gives the same result when compiled, and return it compiled."""
    compiled = compile(code)
    for _ in range(2):  # The first call's pattern of sharing guides the second.
        assert_equal(compiled(make_image()), code(make_image()), tolerance)
    return compiled


def assert_same_draws(code, make_input=make_photo, tolerance=0, seeds=range(8)):
    """Assert the same result for each seed, and that every generator ends in the same state."""
    compiled = compile(code)

    def run(function, seed):
        for seed_one in (random.seed, np.random.seed, torch.manual_seed):
            seed_one(seed)
        result = function(make_input())
        return result, (random.random(), np.random.rand(), torch.rand(1).item())

    for seed in seeds:
        (actual, after), (expected, expected_after) = run(compiled, seed), run(code, seed)
        assert after == expected_after, f"seed {seed}"
        assert_equal(actual, expected, tolerance)
    plan = compiled.explain()
    assert any(step.runs == "compiled" or "compiled calls" in step.reason for step in plan.steps)
    return compiled


def is_lazy(value):
    return defer(value) is not None


def list_inner(plan):
    return [(step.name, step.runs) for step in plan.steps if step.inside]


def read_summary(plan):
    """Return the calls that were compiled, and those that needed pixels."""
    reason = next(step.reason for step in plan.steps if step.runs == "python")
    parts = dict(part.split(": ") for part in reason.split("; ") if ": " in part)
    labels = "compiled calls", "pixels are made for"
    return [set(filter(None, parts.get(label, "").split(", "))) for label in labels]
