"""A transform's RNGs are seeded wherever they are stored. The training program's are untouched."""

import random
import sys
import threading
import warnings
from collections import deque
from random import Random

import albumentations as A
import kornia.augmentation as K
import numba
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from ffcv.loader import OrderOption
from support.loading import collect, in_python, load_only, make_loader
from timm.data import Mixup, create_transform
from torch.utils import data as samplers
from torchvision.transforms import v2

from ffcv_bridge import Joint, wrap
from ffcv_bridge.adapters.calling import generators
from ffcv_bridge.adapters.calling.calls import Call, CallFailed, Chain
from ffcv_bridge.adapters.calling.contents import walk
from ffcv_bridge.adapters.calling.conversion import Conversion


class DeeplyNested:
    def __init__(self):
        self.notes = [{"id": number, "boxes": [number]} for number in range(25_000)]
        self.parts = [[A.Compose([A.GaussNoise(p=1)], seed=0)]]

    def __call__(self, image):
        return self.parts[0][0](image=np.asarray(image))["image"]


class Slotted:
    __slots__ = ("queue",)

    def __init__(self):
        self.queue = deque([np.random.default_rng(0)])

    def __call__(self, _):
        return self.queue[0].random(2)


class BitGenerators:
    def __init__(self):
        self.bits = np.random.PCG64(0)

    def __call__(self, _):
        return np.random.Generator(self.bits).random(2)


class LegacyInterface:
    def __init__(self):
        self.rng = np.random.RandomState(np.random.PCG64(0))

    def __call__(self, _):
        return self.rng.randn(3)  # An odd count leaves a normal value cached in the generator.


class Lazy:
    def __call__(self, _):
        if not hasattr(self, "rng"):
            self.rng = np.random.default_rng(0)
        return self.rng.random(2)


class LazyInBranches:
    """Creates its RNGs lazily, in an order that depends on the samples that a worker gets."""

    def __call__(self, _):
        name, make = ("rare", np.random.RandomState) if random.random() < 0.2 else ("usual", Random)
        return np.full(2, vars(self).setdefault(name, make(0)).random())


class LazyInTheMainProcess(Lazy):
    def __init__(self):
        self.lock = threading.Lock()

    def __deepcopy__(self, _):
        return type(self)()


def read_epoch(loader):
    return {index: image.tobytes() for index, image in collect(loader).items()}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        DeeplyNested,
        Slotted,
        BitGenerators,
        LegacyInterface,
        Lazy,
        LazyInBranches,
        LazyInTheMainProcess,
    ],
)
def test_draws_are_keyed_wherever_the_generator_lives(data, make):
    loader = make_loader(data.copies, [make()], indices=range(24))
    first, second = read_epoch(loader), read_epoch(loader)

    other = make_loader(data.copies, [make()], 3, indices=range(23, -1, -1), num_workers=1)
    other.set_epoch(1)

    assert len({*first.values(), *second.values()}) == 48
    assert read_epoch(other) == second


def test_a_generator_created_by_a_batch_step_is_keyed(data):
    class Noise(torch.nn.Module):
        def forward(self, batch):
            vars(self).setdefault("generator", torch.Generator())
            return batch + torch.rand(batch.shape, generator=self.generator)

    loader, other = (make_loader(data.copies, [F.ToTensor(), Noise()]) for _ in range(2))
    first, second = read_epoch(loader), read_epoch(loader)
    other.set_epoch(1)

    assert first[0] != second[0]
    assert read_epoch(other) == second


def test_a_batch_step_that_draws_only_for_some_batches_is_keyed(data):
    def shift_late_labels(labels):
        return labels + np.random.rand() if labels[0] >= 48 else labels * 1.0

    def load():
        pipelines = {"label": [wrap(shift_late_labels, per_sample=False)]}
        return [labels.tolist() for (labels,) in load_only(data.small.path, pipelines)]

    assert load() == load()


def test_a_global_generator_of_an_installed_package_is_keyed(data, tmp_path, monkeypatch):
    source = "import random\nRNG = random.Random(0)\ndef draw(_): return RNG.random()\n"
    (tmp_path / "noise_package.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        "ffcv_bridge.adapters.calling.contents._list_install_folders", lambda: str(tmp_path)
    )
    draw = __import__("noise_package").draw
    chain = Chain([Call(lambda sample: draw(sample), Conversion())])

    with chain.preserving_rng_state():
        assert chain.apply(0, [1]) == chain.apply(0, [1]) != chain.apply(0, [2])


INSTALLED_BASE = """
import numpy as np

class Randomizable:
    R = np.random.RandomState()

class Noise(Randomizable):
    def __call__(self, _):
        return self.R.rand()
"""


@pytest.mark.parametrize("is_subclassed", [False, True])
def test_a_generator_on_an_installed_base_class_is_keyed(tmp_path, monkeypatch, is_subclassed):
    (tmp_path / f"base_{is_subclassed}.py").write_text(INSTALLED_BASE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        "ffcv_bridge.adapters.calling.contents._list_install_folders", lambda: str(tmp_path)
    )
    noise = __import__(f"base_{is_subclassed}").Noise
    chain = Chain([Call((type("Own", (noise,), {}) if is_subclassed else noise)(), Conversion())])

    with chain.preserving_rng_state():
        assert chain.apply(0, [1]) == chain.apply(0, [1]) != chain.apply(0, [2])


@numba.njit
def draw_compiled():
    return np.array([np.random.standard_normal(), random.random()])


def test_the_search_for_generators_stays_out_of_numbas_compiler():
    found = list(walk(draw_compiled))

    assert draw_compiled.py_func in [value for value in found if callable(value)]
    assert len(found) < 20


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "step",
    [
        lambda _: draw_compiled(),
        wrap(lambda batch: draw_compiled() + batch[:, 0, 0, :2], per_sample=False),
    ],
)
def test_draws_in_the_users_numba_function_are_keyed(data, step):
    first, same, other = (
        read_epoch(make_loader(data.copies, [step], 1, seed=seed, num_workers=workers))
        for seed, workers in ((0, 2), (0, 1), (1, 2))
    )

    assert first == same
    assert len({*first.values(), *other.values()}) == 128


@pytest.mark.parametrize(
    "draw",
    [
        lambda _: np.random.default_rng().random(),
        lambda _: random.SystemRandom().random(),
        wrap(lambda batch: np.random.default_rng().random(len(batch)), per_sample=False),
    ],
)
def test_draws_that_cannot_be_keyed_warn_once(data, draw):
    with pytest.warns(UserWarning, match="step 1.*same sample and seed") as caught:
        list(make_loader(data.small, [draw]))

    assert len(caught) == 1


def mix(mixer):
    joint = Joint(mixer)
    return {"pipelines": {"image": [T.ToTensor(), joint.image], "label": [joint.labels]}}


def on_images(*steps, **arguments):
    return {"pipelines": {"image": list(steps)}, **arguments}


def make_timm():
    return create_transform(16, is_training=True, auto_augment="rand-m9-mstd0.5", re_prob=1)


LIBRARY_CASES = {
    "torchvision": lambda: on_images(T.RandomOrder([T.RandomCrop(32), T.ColorJitter(0.4)])),
    "uncompiled": lambda: on_images(
        in_python(v2.AugMix()), T.RandomChoice([in_python(T.RandomPerspective())])
    ),
    "timm": lambda: on_images(make_timm()),
    "timm in Python": lambda: on_images(make_timm(), compile=False),
    "albumentations": lambda: on_images(A.Compose([A.CoarseDropout(), A.GaussNoise()])),
    "kornia": lambda: on_images(K.ColorJiggle(0.4), wrap(K.RandomErasing(), per_sample=False)),
    "timm's mixer": lambda: mix(Mixup(1, 1, num_classes=100)),
    "v2's mixer": lambda: mix(v2.RandomChoice([v2.MixUp(num_classes=100)])),
    **{order.name: lambda order=order: on_images(order=order) for order in OrderOption},
    "RandomSampler": lambda: on_images(sampler=samplers.RandomSampler(range(100))),
    "weights": lambda: on_images(sampler=samplers.WeightedRandomSampler([1] * 100, 50)),
}


def read_global_states():
    numpy = np.random.get_state()
    return torch.get_rng_state().tolist(), random.getstate(), numpy[1].tolist(), numpy[2]


@pytest.mark.slow
@pytest.mark.parametrize("make", LIBRARY_CASES.values(), ids=LIBRARY_CASES)
def test_iterating_never_touches_a_global_generator(data, make, monkeypatch):
    """The loader neither draws from a global RNG, nor seeds one and then restores its state."""
    arguments, touched = make(), []
    for name in ("seed_generator", "_write_state"):
        original = getattr(generators, name)
        spy = lambda rng, value, call=original: (touched.append(rng), call(rng, value))  # noqa: E731
        monkeypatch.setattr(generators, name, spy)
    before = read_global_states()

    list(load_only(data.small.path, arguments.pop("pipelines"), 10, **arguments))

    assert read_global_states() == before
    assert touched
    assert not {*map(id, touched)} & {*map(id, generators._GLOBALS)}


def test_the_main_thread_draws_undisturbed_beside_a_prefetching_thread(data):
    def draw():
        return torch.rand(()).item(), random.random(), np.random.rand()

    def seed_all():
        random.seed(7), np.random.seed(7), torch.manual_seed(7)

    joint = Joint(Mixup(1, num_classes=100))
    pipelines = {"image": [make_timm(), joint.image], "label": [joint.labels]}
    sampler = samplers.RandomSampler(range(100))
    loader, counts = load_only(data.small.path, pipelines, 10, sampler=sampler), []
    thread = threading.Thread(target=lambda: counts.extend(len(list(loader)) for _ in range(3)))

    seed_all()
    thread.start()
    drawn = []
    while thread.is_alive():
        drawn.append(draw())
        thread.join(0.0002)

    seed_all()
    assert counts == [10] * 3
    assert drawn == [draw() for _ in drawn]
    assert sys.modules["timm.data.mixup"].np is np


def list_default_transforms():
    for module, prefix in ((K, "Random"), (v2, ""), (T, "")):
        for name in filter(lambda name: name.startswith(prefix), dir(module)):
            cls = getattr(module, name)
            if isinstance(cls, type) and issubclass(cls, torch.nn.Module) and "3D" not in name:
                try:
                    with warnings.catch_warnings(action="ignore"):
                        yield cls()
                except Exception:  # It needs arguments, or another package.
                    continue


@pytest.mark.filterwarnings("ignore")
def test_private_generators_give_the_draws_of_the_global_ones():
    image, compared = torch.rand(2, 3, 32, 32), 0
    for transform in list_default_transforms():
        chain = Chain([Call(transform, Conversion())])
        try:
            with generators.preserving_rng_state([chain.generators], redirects=False):
                expected = [chain.apply(image.clone(), [key]) for key in range(3)]
        except CallFailed:
            continue
        before = torch.get_rng_state()

        with chain.preserving_rng_state():
            actual = [chain.apply(image.clone(), [key]) for key in range(3)]
            assert torch.get_rng_state().equal(before), transform

        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        compared += 1

    assert compared > 50
