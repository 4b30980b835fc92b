"""A plan is reused only while planning again would give the same one."""

import sys
from types import ModuleType

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from support.loading import MEAN, STD, make_loader

import ffcv_bridge as fb
from ffcv_bridge.adapters.calling.contents import is_users_module
from ffcv_bridge.adapters.registration import EQUIVALENTS
from ffcv_bridge.loading.plan import reuse, worker_parity


def start_epoch(loader):
    """Return the first batch's images, and the step that made them."""
    return next(iter(loader))[0], loader.code.outputs[0]


@pytest.mark.parametrize("crop", [T.RandomCrop(16), A.Compose([A.RandomCrop(16, 16)])])
def test_an_unchanged_plan_is_reused_with_new_draws(data, crop):
    with make_loader(data.photos, [crop, T.ToTensor()]) as loader:
        (first, step), (second, same_step) = start_epoch(loader), start_epoch(loader)

    assert step is same_step
    assert not first.equal(second)


def test_any_change_to_a_step_takes_effect(data):
    normalize = T.Normalize(torch.tensor(MEAN), STD)
    steps = T.Compose([crop := T.CenterCrop(16), T.ToTensor(), normalize])
    with make_loader(data.photos, [steps]) as loader:
        first, _ = start_epoch(loader)
        normalize.mean += 1
        assert (start_epoch(loader)[0] < first).all()
        crop.size = 8, 12
        assert start_epoch(loader)[0].shape[2:] == (8, 12)
        del steps.transforms[1:]
        assert start_epoch(loader)[0].dtype in (torch.uint8, "uint8")


def test_a_class_that_depends_on_more_than_its_state_is_read_at_each_epoch(data):
    class Middle:
        side = 16

        def __call__(self, image):
            return T.CenterCrop(Middle.side)(image)

    fb.register(Middle)(lambda _: T.CenterCrop(Middle.side))
    try:
        with make_loader(data.photos, [Middle(), T.ToTensor()]) as loader:
            assert start_epoch(loader)[0].shape[2:] == (16, 16)
            Middle.side = 10
            assert start_epoch(loader)[0].shape[2:] == (10, 10)
    finally:
        del EQUIVALENTS[Middle]


@pytest.fixture
def plans(monkeypatch):
    """Has an item for each time that the passes have run."""
    made, make_plan = [], reuse.make_plan
    monkeypatch.setattr(reuse, "make_plan", lambda *given: made.append(1) or make_plan(*given))
    return made


class Fill:
    side = 4

    def __init__(self, value):
        self.value = value

    def __call__(self, image, **_):
        return np.full((self.side, self.side, 3), int(self.value), np.uint8)


@pytest.mark.parametrize(
    "build",
    [
        lambda: [lambda image: image.rotate(360 * torch.rand(()).item()), T.ToTensor()],
        lambda: [T.RandomApply([T.Lambda(lambda image: image.rotate(90))]), T.ToTensor()],
        lambda: [A.Compose([A.RandomGridShuffle(p=1), A.Lambda(lambda image, **_: ~image)])],
    ],
    ids=["function", "choice", "library"],
)
def test_a_plan_with_calls_is_reused_and_gives_what_a_new_one_gives(data, plans, build):
    with make_loader(data.small, build(), seed=1) as loader:
        reused = [start_epoch(loader)[0] for _ in range(3)]
    assert len(plans) == 1

    with make_loader(data.small, build(), seed=1, recompile=True) as loader:
        fresh = [start_epoch(loader)[0] for _ in range(3)]

    np.testing.assert_array_equal(np.stack(reused), np.stack(fresh))
    assert not np.array_equal(reused[0], reused[1])


@pytest.mark.filterwarnings("ignore:.*same sample and seed")
def test_workers_lose_their_state_although_the_plan_is_reused(data, plans):
    class Counter:
        calls = 0

        def __call__(self, image):
            self.calls += 1
            return self.calls

    with make_loader(data.small, [Counter()], num_workers=1, indices=range(8)) as loader:
        counts = [start_epoch(loader)[0].tolist() for _ in range(2)]

    assert counts == [list(range(1, 9))] * 2
    assert len(plans) == 1


def test_a_change_that_no_probe_sample_shows_takes_effect(data):
    marks = {}

    def look_up(label):
        return marks.get(int(label), -1)

    with fb.Loader(data.small.path, 8, pipelines={"image": None, "label": [look_up]}) as loader:
        assert start_epoch(loader)[0].tolist() == [-1] * 8
        marks[7] = 70
        assert start_epoch(loader)[0].tolist() == [-1] * 7 + [70]


@pytest.mark.parametrize("hold", [lambda fill: fill, A.Lambda], ids=["called", "copied"])
def test_changes_to_own_objects_take_effect(data, monkeypatch, hold):
    steps = [hold(fill := Fill(1)), T.ToTensor(), T.CenterCrop(6)]
    with make_loader(data.small, steps) as loader:
        assert start_epoch(loader)[0][0].sum().item() * 255 == pytest.approx(1 * 4 * 4 * 3)
        fill.value = 2
        assert start_epoch(loader)[0][0].sum().item() * 255 == pytest.approx(2 * 4 * 4 * 3)
        monkeypatch.setattr(Fill, "side", 8)
        assert start_epoch(loader)[0][0].sum().item() * 255 == pytest.approx(2 * 6 * 6 * 3)


def test_an_equal_replacement_brings_its_own_shared_memory(data):
    steps = T.Compose([Fill(torch.zeros(()).share_memory_())])
    with make_loader(data.small, [steps], batches_ahead=0) as loader:
        start_epoch(loader)
        steps.transforms[0] = fill = Fill(torch.zeros(()).share_memory_())
        batches = iter(loader)
        next(batches)
        fill.value += 3

        assert list(batches)[-1][0].max() == 3


def test_a_package_that_is_installed_on_the_path_is_not_own_code(tmp_path, monkeypatch):
    (tmp_path / "held-1.dist-info").mkdir()
    (tmp_path / "held-1.dist-info/RECORD").write_text(
        "held/__init__.py,,\nheld/a/b.py,sha256=x,1\n"
    )
    files = {"held": "held/__init__.py", "held.a.b": "held/a/b.py", "mine": "mine.py"}
    for name, file in files.items():
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        module.__file__ = str(tmp_path / file)

    assert list(filter(is_users_module, files)) == ["mine"]


def test_one_large_probe_sample_is_kept_for_the_comparison(data, plans, monkeypatch):
    monkeypatch.setattr(worker_parity, "_MAX_BASELINE_BYTES", 2 * data.small.images[0].nbytes)

    with make_loader(data.small, [Fill(1)]) as loader:
        start_epoch(loader)

    assert len(plans) == 1
