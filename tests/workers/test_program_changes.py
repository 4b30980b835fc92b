"""Transforms see what the program has changed in imported modules, which a worker lacks."""

import os
import random
import sys
from dataclasses import dataclass

import albumentations as A
import numpy as np
import pytest
import torchvision.transforms as T
import torchvision.transforms.functional as TF
from PIL import ImageColor, ImageOps
from support.loading import apply_to_pil, assert_same, collect, first_batch, make_loader

from ffcv_bridge import Decode, Loader
from ffcv_bridge.cli.diagnostics.planning import format_passes
from ffcv_bridge.lazy.hooks import install_hooks
from ffcv_bridge.loading.plan import worker_parity


def list_reasons(loader):
    return " ".join(step.reason or "" for step in loader.explain().steps)


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("step", [T.ToTensor(), lambda image: TF.to_tensor(image)])
def test_a_patched_library_function_is_used(data, monkeypatch, step, compile):
    install_hooks()  # Otherwise the function would have no hook in later tests.
    original = TF.to_tensor
    monkeypatch.setattr(TF, "to_tensor", lambda image: original(image) * 2 - 1)

    images = first_batch(data.small, [ImageOps.mirror, step], compile=compile)

    expected = apply_to_pil(T.Compose([ImageOps.mirror, step]), data.small.images[:8])
    assert images.min() < 0
    assert_same(images.numpy(), np.stack(expected))


@pytest.mark.parametrize("slots", [False, True])
def test_a_patch_shows_in_a_result_of_the_users_class(data, monkeypatch, slots):
    @dataclass(slots=slots)
    class Example:
        label: object
        itself: object = None

    def describe(label):
        example = Example(ImageColor.getrgb("red"))
        example.itself = example
        return example

    monkeypatch.setattr(ImageColor, "getrgb", lambda name: "patched")
    pipelines = {"image": None, "label": [Decode(), describe]}

    with Loader(data.small.path, 8, pipelines=pipelines) as loader:
        (examples,) = next(iter(loader))

    assert [example.label for example in examples] == ["patched"] * 8


@pytest.fixture
def settings(tmp_path, monkeypatch):
    (tmp_path / "late_settings.py").write_text("OFFSET = 0\nTABLE = None\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("late_settings")
    del sys.modules["late_settings"]


def test_a_module_that_is_imported_in_the_call_has_its_current_values(data, settings):
    def read_offset(image):
        import late_settings

        return late_settings.OFFSET

    loader = make_loader(data.small, [ImageOps.mirror, read_offset])
    assert "main process" not in list_reasons(loader)

    settings.OFFSET = 5

    assert set(map(int, collect(loader).values())) == {5}
    assert list_reasons(loader).count("other results in a worker") == 1


@pytest.mark.parametrize("probability", [1, 0.15, 0.06])
def test_a_value_without_which_a_branch_fails_is_there(data, settings, monkeypatch, probability):
    monkeypatch.setattr(worker_parity, "_MAX_SECONDS", 600)

    def look_up(image):
        import late_settings

        return late_settings.TABLE["value"] if random.random() < probability else 0

    settings.TABLE = {"value": 5}

    assert max(collect(make_loader(data.small, [look_up])).values()) == 5


class Counter:
    calls = 0

    def __call__(self, image):
        self.calls += 1
        return self.calls


@pytest.mark.filterwarnings("ignore:.*same sample and seed")
@pytest.mark.parametrize(
    "step",
    [
        lambda image: os.getpid(),
        lambda image: np.random.default_rng().random(),
        Counter(),
        A.Rotate(interpolation=0, p=1),
    ],
)
def test_other_differences_leave_a_step_in_the_workers(data, step):
    assert "main process" not in list_reasons(make_loader(data.small, [step], compile=False))


def test_the_comparison_leaves_no_state_in_a_worker(data):
    with pytest.warns(UserWarning, match="same sample and seed"):
        counts = first_batch(data.small, [Counter()], num_workers=1, batches_ahead=0)

    assert counts.tolist() == list(range(1, 9))


def test_steps_that_share_generators_stay_in_one_trip(data):
    steps = [A.RandomGridShuffle(p=1), A.PixelDropout(p=1), A.RandomGridShuffle(p=1)]

    assert format_passes(data.small.path, {"image": steps})["synchronize"].count("CallIn") == 1
