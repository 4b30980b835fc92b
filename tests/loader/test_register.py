"""`register`: a user's class runs compiled, as long as it matches its equivalent."""

import random

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from PIL import ImageOps
from support.loading import MEAN, STD, apply_to_pil, assert_same, first_batch, make_loader

from ffcv_bridge import PipelineError, register
from ffcv_bridge.adapters import registration

pytestmark = pytest.mark.filterwarnings("error:.*registered")


@pytest.fixture(autouse=True)
def _forget_registrations():
    yield
    registration.EQUIVALENTS.clear()


class Solarize:
    def __init__(self, p, threshold=128, draw="python"):
        self.p, self.threshold, self.draw = p, threshold, draw
        self.generator, self.calls = np.random.default_rng(0), 0

    def __call__(self, image):
        self.calls += 1
        draws = {
            "python": lambda: random.random(),
            "numpy": lambda: np.random.rand(),
            "torch": lambda: torch.rand(1).item(),
            "held": lambda: self.generator.random(),
        }
        return ImageOps.solarize(image, self.threshold) if draws[self.draw]() < self.p else image


class Preset:
    def __init__(self, *transforms):
        self.transform = T.Compose(transforms)

    def __call__(self, image):
        return self.transform(image)


def as_torchvision(transform):
    return T.RandomSolarize(transform.threshold, transform.p)


def explain_step(loader, number=1):
    step = loader.explain().steps[number]
    return step.runs, step.reason


def measure_share(loader, original):
    return np.mean(
        [not np.array_equal(image, original) for images, _ in loader for image in images]
    )


@pytest.mark.parametrize("draw", ["python", "numpy", "torch", "held"])
def test_a_registered_class_is_compiled_and_keeps_its_probabilities(data, draw):
    register(Solarize)(as_torchvision)
    transform = Solarize(0.2, draw=draw)

    loader = make_loader(data.copies, [transform], 100, indices=[0] * 1000)

    assert explain_step(loader) == ("compiled", None)
    assert loader.explain().steps[1].name == "Solarize"
    assert 0.16 < measure_share(loader, data.copies.images[0]) < 0.24
    assert transform.calls == 0


def test_a_class_around_a_whole_recipe_gives_the_recipes_batch(data):
    register(Preset)(lambda preset: preset.transform)
    erase = T.RandomErasing(1, (0.1, 0.1), (1, 1), value=9)
    steps = [T.Resize(20), T.CenterCrop(16), T.ToTensor(), T.Normalize(MEAN, STD)]

    loader = make_loader(data.small, [Preset(*steps, erase)])

    images = next(iter(loader))[0]
    expected = torch.from_numpy(np.stack(apply_to_pil(Preset(*steps), data.small.images[:8])))
    assert explain_step(loader) == ("compiled", None)
    assert_same(torch.where(images == 9, expected, images), expected)
    assert (images == 9).sum() == 8 * 3 * 5 * 5


def test_a_registered_class_is_compiled_inside_a_choice(data):
    register(Solarize)(as_torchvision)

    loader = make_loader(
        data.copies, [T.RandomApply([Solarize(0.5)], 0.5)], 100, indices=[0] * 1000
    )

    assert explain_step(loader) == ("compiled", None)
    assert loader.explain().steps[1].name == "RandomApply"
    assert 0.2 < measure_share(loader, data.copies.images[0]) < 0.3


def test_a_class_for_pil_images_may_be_equivalent_to_a_transform_for_arrays(data):
    class Mirror:
        def __call__(self, image):
            return ImageOps.mirror(image)

    register(Mirror)(lambda _: A.HorizontalFlip(p=1))
    loader = make_loader(data.small, [Mirror()])

    assert explain_step(loader) == ("compiled", None)
    assert_same(next(iter(loader))[0], np.stack(data.small.images[:8])[:, :, ::-1])


def test_changed_settings_are_read_at_each_epoch(data):
    register(Solarize)(as_torchvision)
    loader = make_loader(data.copies, [transform := Solarize(0)], indices=[0] * 16)

    before = measure_share(loader, data.copies.images[0])
    transform.p = 1

    assert (before, measure_share(loader, data.copies.images[0])) == (0, 1)


@pytest.mark.parametrize(
    "wrong", [T.RandomSolarize(128, 0.6), T.RandomSolarize(130, 0.5), T.ToTensor(), T.Pad(1)]
)
def test_a_wrong_equivalent_warns_and_is_not_used(data, wrong):
    expected = first_batch(data.small, [Solarize(0.5)], seed=1)
    register(Solarize)(lambda _: wrong)

    with pytest.warns(UserWarning, match="Solarize differs from its registered equivalent"):
        loader = make_loader(data.small, [Solarize(0.5)], seed=1)

    assert explain_step(loader)[0] == "python"
    assert_same(next(iter(loader))[0], expected)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda _: None, "its registered function returned None"),
        (lambda transform: T.Compose([transform]), "leads back to its own class"),
        (lambda _: A.FancyPCA(p=1), "it is registered as FancyPCA, and there is no kernel for it"),
    ],
)
def test_explain_says_why_a_registered_class_is_not_compiled(data, function, reason):
    register(Solarize)(function)

    runs, found = explain_step(make_loader(data.small, [Solarize(0.5)]))

    assert runs == "python"
    assert reason in found


def test_subclasses_and_compile_false_are_not_affected(data):
    class Subclass(Solarize):
        pass

    register(Solarize)(lambda _: 1 / 0)

    assert explain_step(make_loader(data.small, [Subclass(0.5)]))[0] == "python"
    assert explain_step(make_loader(data.small, [Solarize(0.5)], compile=False))[0] == "python"
    with pytest.raises(PipelineError, match="registered for Solarize raised ZeroDivisionError"):
        make_loader(data.small, [Solarize(0.5)])


def test_register_needs_a_class():
    with pytest.raises(TypeError, match=r"@register\(YourClass\)"):
        register(as_torchvision)
