"""A choice with a child that has no kernel: only the samples that pick it leave compiled code."""

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from PIL import ImageOps
from support.loading import apply_to_pil, assert_same, collect, first_batch, list_runs, make_loader
from support.releases import UNFORCED_SOME_OF
from torchvision.transforms import v2

from ffcv_bridge import TransformError, wrap
from ffcv_bridge.loading.workers.pool import Workers

SAMPLES = 600


def mirror(image):
    return ImageOps.mirror(image)


def mirror_array(image, **_):
    return image[:, ::-1].copy()


class Mirror(A.ImageOnlyTransform):
    def apply(self, image, **_):
        return mirror_array(image)


class Invert(A.ImageOnlyTransform):
    def apply(self, image, **_):
        return 255 - image


def count_outcomes(data, steps, **options):
    """The fractions of samples that are unchanged, mirrored, inverted, and both."""
    loader = make_loader(data.copies, steps, 200, indices=[0] * SAMPLES, **options)
    images, plain = np.concatenate([batch for batch, _ in loader]), data.copies.images[0]
    outcomes = plain, plain[:, ::-1], 255 - plain, 255 - plain[:, ::-1]
    counts = np.array([(images == outcome).all(axis=(1, 2, 3)).sum() for outcome in outcomes])
    assert counts.sum() == SAMPLES
    return counts / SAMPLES, list_runs(loader)[1:]


INVERT = T.RandomInvert(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "shares", "runs"),
    [
        (T.RandomApply([mirror], 0.3), (0.7, 0.3, 0, 0), "p"),
        (T.RandomApply([mirror], 0), (1, 0, 0, 0), "p"),
        (v2.RandomApply([INVERT, mirror], 0.3), (0.7, 0, 0, 0.3), "cp"),
        (T.RandomApply([T.Compose([mirror, T.RandomInvert(0.5)])]), (0.5, 0.25, 0, 0.25), "pc"),
        (T.RandomApply([INVERT, T.RandomApply([mirror], 0.25)], 0.8), (0.2, 0, 0.6, 0.2), "cp"),
        (
            T.RandomChoice([mirror, INVERT, torch.nn.Identity()], [1, 2, 1]),
            (0.25, 0.25, 0.5, 0),
            "pcc",
        ),
        (v2.RandomOrder([mirror, INVERT]), (0, 0, 0, 1), "pc"),
        (A.Lambda(image=mirror_array, p=0.2), (0.8, 0.2, 0, 0), "p"),
        (A.OneOf([Mirror(p=0.1), A.NoOp(p=0.3)], p=0.8), (0.8, 0.2, 0, 0), "pc"),
        (A.OneOf([A.HorizontalFlip(p=0.1), Invert(p=0.3)], p=1), (0, 0.25, 0.75, 0), "cp"),
        pytest.param(
            A.SomeOf([A.HorizontalFlip(), Invert(p=1), A.NoOp()], 2),
            (1 / 6, 1 / 6, 1 / 2, 1 / 6),
            "cpc",
            marks=UNFORCED_SOME_OF,
        ),
    ],
)
def test_children_are_drawn_as_in_the_library(data, transform, shares, runs):
    found, found_runs = count_outcomes(data, [transform])

    assert "".join(run[0] for run in found_runs) == runs
    np.testing.assert_allclose(found, shares, atol=0.06)
    np.testing.assert_array_equal(found == 0, np.equal(shares, 0))


def test_only_the_samples_that_draw_a_function_reach_the_workers(data, monkeypatch):
    steps = [T.RandomCrop(32), T.RandomApply([mirror], 0.1), T.ToTensor()]
    loader = make_loader(data.copies, steps, 100, indices=[0] * SAMPLES)
    sent = []
    apply = Workers.apply

    def record(workers, chain, item, *stopped):
        sent.extend(item.keys if item.slots and item.slots[0] else ())  # Probe calls have no slots.
        return apply(workers, chain, item, *stopped)

    monkeypatch.setattr(Workers, "apply", record)

    images = torch.cat([batch for batch, _ in loader])

    assert list_runs(loader) == ["compiled", "compiled", "python", "compiled"]
    assert "only the samples that draw it in RandomApply" in loader.explain().steps[2].reason
    is_changed = (images != T.ToTensor()(data.copies.images[0])).flatten(1).any(1)
    assert 30 < len(sent) == is_changed.sum() < 90


def test_draws_do_not_depend_on_batches_or_workers(data):
    def shrink(image):
        return image.reduce(2)

    choice = T.RandomChoice([shrink, T.ColorJitter(0.5), T.RandomApply([mirror, T.Pad(3)])])
    steps = [choice, T.Resize((11, 11))]

    one = collect(make_loader(data.mixed, steps, 16, num_workers=1))
    other = collect(make_loader(data.mixed, steps, 3, indices=range(15, -1, -1)))

    for index, image in one.items():
        assert_same(other[index], image)


def test_floats_are_compiled_on_both_sides_of_a_function(data):
    steps = [T.ToTensor(), T.RandomApply([torch.sqrt]), T.RandomInvert(1), T.Normalize([0.5], [2])]
    loader = make_loader(data.copies, steps, 64)

    ((images, _),) = loader

    assert list_runs(loader) == ["compiled", "compiled", "python", "compiled", "compiled"]
    plain = T.ToTensor()(data.copies.images[0])
    matches = [
        [torch.allclose(i, (0.5 - o) / 2, atol=1e-6) for i in images] for o in (plain, plain.sqrt())
    ]
    assert np.sum(matches) == 64
    assert 16 < sum(matches[0]) < 48


@pytest.mark.parametrize(
    "children",
    [
        [T.ToTensor(), torch.sqrt, T.ToPILImage()],
        [T.Grayscale(), lambda image: image.convert("RGB")],
    ],
)
def test_children_that_change_the_sample_spec_stay_together(data, children):
    loader = make_loader(data.small, [T.RandomApply(children, 1)])

    images, _ = next(iter(loader))

    assert [step.name for step in loader.explain().steps][:2] == ["Decode", "RandomApply"]
    assert_same(images, np.stack(apply_to_pil(T.Compose(children), data.small.images[:8])))


def test_a_child_that_cannot_be_sent_runs_in_the_main_process(data):
    unsendable = (item for item in ())

    shares, _ = count_outcomes(data, [T.RandomApply([lambda image: unsendable and mirror(image)])])

    np.testing.assert_allclose(shares, (0.5, 0.5, 0, 0), atol=0.06)


def test_a_failing_child_names_its_sample(data):
    def refuse_small(image):
        assert image.height > 20
        return image

    with pytest.raises(TransformError, match=r"step 1 \(refuse_small\) failed on sample 7"):
        first_batch(data.mixed, [T.RandomApply([refuse_small], 1), T.Resize((5, 5))])


@pytest.mark.parametrize("probability", [0, 0.5])
def test_conversions_after_a_choice_reach_every_sample(data, probability):
    to_image = [F.ToTensor(), F.ToTorchImage()]
    same = A.Lambda(image=lambda image, **_: image, p=probability)
    shrink = T.RandomChoice([T.Resize((16, 16)), lambda image: image.resize((16, 16))])

    images = first_batch(data.small, [*to_image, A.NoOp(), same])

    assert_same(images, first_batch(data.small, to_image))
    assert first_batch(data.small, [shrink, F.Cutout(4)]).shape == (8, 16, 16, 3)


def test_a_batch_that_the_users_code_returned_is_not_written_to(data):
    kept = torch.ones(1, 1, 32, 32, dtype=torch.uint8)
    constant = wrap(lambda batch: kept.expand(len(batch), 3, 32, 32), per_sample=False)
    steps = [F.ToTensor(), F.ToTorchImage(), constant, T.RandomApply([torch.zeros_like])]

    images = first_batch(data.small, steps, 32)

    assert 8 < images.flatten(1).all(1).sum() < 24
    assert kept.all()


@pytest.mark.slow
@pytest.mark.parametrize("compile", [True, False])
def test_wrap_works_inside_a_choice(data, compile):
    choice = T.RandomApply([wrap(np.fliplr, input="numpy"), wrap(INVERT, compile=False)])

    shares, runs = count_outcomes(data, [choice], compile=compile)

    np.testing.assert_allclose(shares, (0.5, 0, 0, 0.5), atol=0.06)
    assert set(runs) == {"python"}


@pytest.mark.slow
@UNFORCED_SOME_OF
def test_more_draws_than_a_frame_holds_run_in_python(data):
    children = [A.HorizontalFlip(), A.Lambda(image=mirror_array)]

    shares, _ = count_outcomes(data, [A.SomeOf(children, 32, replace=True, p=0.5)])

    np.testing.assert_allclose(shares, (0.75, 0.25, 0, 0), atol=0.06)


@pytest.mark.parametrize("other", [T.RandomVerticalFlip(1), lambda image: image.flip(1)])
def test_a_look_up_table_is_compiled_inside_a_choice(data, other):
    normalize, image = T.Normalize(0.5, 0.25), T.ToTensor()(data.copies.images[0])
    steps = [T.ToTensor(), T.RandomChoice([normalize, other])]
    loader = make_loader(data.copies, steps, 200, indices=[0] * 200)

    images = next(iter(loader))[0]

    assert list_runs(loader)[:2] == ["compiled", "compiled"]
    is_normalized = (images == normalize(image)).flatten(1).all(1)
    assert 70 < is_normalized.sum() < 130
    assert (images[~is_normalized] == image.flip(1)).all()
