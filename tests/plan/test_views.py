"""`Views`: several results from one decoded image."""

import random

import albumentations as A
import ffcv
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from ffcv.fields.decoders import SimpleRGBImageDecoder
from PIL import ImageFilter, ImageOps
from support.loading import apply_to_pil, assert_same, first_batch, list_runs, make_loader, to_nchw

from ffcv_bridge import PipelineError, TransformError, Views, wrap
from ffcv_bridge.compiler.kernels.jpeg.decode import decode_viewport
from ffcv_bridge.loading.runtime.tasks.program import RunProgram

SMALL = T.Compose([T.Resize((12, 10)), T.RandomInvert(1)])
LARGE = T.Compose([T.CenterCrop(40), T.RandomHorizontalFlip(1), T.ToTensor()])


def expect(transform, images):
    return np.stack(apply_to_pil(transform, images))


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("os_cache", [True, False])
def test_each_view_is_its_transform_of_the_same_image(data, compile, os_cache):
    own = [ImageOps.flip, T.Resize((5, 5))]
    steps = [Views(SMALL, LARGE, own, [SMALL, ImageOps.mirror])]

    views = first_batch(data.mixed, steps, 16, compile=compile, os_cache=os_cache)

    assert type(views) is tuple
    assert torch.is_tensor(views[1])
    transforms = SMALL, LARGE, T.Compose(own), T.Compose([SMALL, ImageOps.mirror])
    for view, transform in zip(views, transforms, strict=True):
        assert_same(np.asarray(view), expect(transform, data.mixed.images))


def test_compiled_views_share_one_task_and_one_decode(data):
    loader = make_loader(data.photos, [Views(SMALL, LARGE, SMALL)])

    tasks = [step.action for stage in loader.code.stages for step in stage.steps]
    (task,) = [task for task in tasks if isinstance(task, RunProgram)]
    decoding = decode_viewport(decoder=0, fast=0, filter=0, is_result=0).code
    assert [instruction.code for instruction in task.executable.program.instructions].count(
        decoding
    ) == 1
    assert set(list_runs(loader)) == {"compiled"}
    views = [step.view for step in loader.explain().steps if step.field == "image"]
    assert views == [(), (0,), (0,), (1,), (1,), (1,), (2,), (2,)]
    assert "image[1]" in str(loader.explain())


@pytest.mark.parametrize("compile", [True, False])
def test_views_of_one_transform_draw_independently_and_repeatably(data, compile):
    flip = T.RandomHorizontalFlip()
    steps, options = [Views(flip, flip)], {"compile": compile}

    views = first_batch(data.copies, steps, 64, **options)

    first, second = ((view != data.copies.images[0]).any(axis=(1, 2, 3)) for view in views)
    assert 16 < (first != second).sum() < 48
    for view, again in zip(
        views, first_batch(data.copies, steps, 7, num_workers=1, **options), strict=True
    ):
        assert_same(again, view[:7])


@pytest.mark.parametrize("before", [[], [T.RandomVerticalFlip(1)], [ImageOps.flip]])
def test_an_in_place_step_never_affects_another_view(data, before):
    def blacken(image):
        image[:] = 0
        return image

    erase = A.CoarseDropout((1, 1), (32, 32), (32, 32), p=1)
    views = Views(erase, [], wrap(blacken, input="numpy"), [], F.Cutout(32), T.CenterCrop(32))

    batches = first_batch(data.small, [*before, views])

    assert not any(batch.any() for batch in batches[::2])
    for batch in batches[1::2]:
        assert_same(batch, expect(T.Compose(before), data.small.images[:8]))


def test_a_users_two_crop_callable_yields_two_batches(data):
    class TwoCrops:
        def __call__(self, image):
            return [augment(image), augment(image)]

    def blur(image):
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))

    augment = T.Compose([T.RandomResizedCrop(24), blur, T.ToTensor()])

    first, second = first_batch(data.copies, [TwoCrops()])

    assert first.shape == second.shape == (8, 3, 24, 24)
    assert len({image.numpy().tobytes() for image in [*first, *second]}) == 16


def test_multi_crop_is_compiled_whole(data):
    large, small = ([T.RandomResizedCrop(side), T.ToTensor()] for side in (224, 96))
    loader = make_loader(data.photos, [Views(*[large] * 2, *[small] * 6)])

    views, _ = next(iter(loader))

    assert [view.shape[-1] for view in views] == [224] * 2 + [96] * 6
    assert len({view.numpy().tobytes() for view in views}) == 8
    assert set(list_runs(loader)) == {"compiled"}


def test_steps_after_views_apply_to_each_and_views_nest(data):
    inner = Views(T.RandomInvert(1), T.RandomVerticalFlip(1))
    steps = [T.Compose([T.CenterCrop(8), Views([], inner)]), F.ToTensor(), F.ToTorchImage()]

    plain, (inverted, flipped) = first_batch(data.small, steps)

    expected = to_nchw(apply_to_pil(T.CenterCrop(8), data.small.images[:8]))
    assert_same(plain, expected)
    assert_same(inverted, 255 - expected)
    assert_same(flipped, expected.flip(2))


def test_views_take_floats_and_one_view_is_a_tuple_of_one(data):
    steps = [T.ToTensor(), Views(Views(T.Normalize([0.5], [0.5])), T.RandomInvert(1))]

    (normalised,), inverted = first_batch(data.small, steps)

    expected = to_nchw(data.small.images[:8]) / 255
    torch.testing.assert_close(normalised, expected * 2 - 1)
    assert_same(inverted, 1 - expected)


def test_a_failure_names_its_view(data):
    steps = [Views(T.Resize((9, 9)), T.RandomCrop(90))]

    with pytest.raises(TransformError, match=r"view 1, step 1 \(RandomCrop\): sample 6 is smaller"):
        first_batch(data.mixed, steps)


def test_misuse_gets_a_clear_error(data):
    with pytest.raises(PipelineError, match="empty"):
        Views()
    with pytest.raises(PipelineError, match=r"view 1.* is the class ToTensor"):
        make_loader(data.small, [Views(SMALL, T.ToTensor)])
    with pytest.raises(PipelineError, match=r"needs ffcv_bridge\.Loader"):
        ffcv.Loader(
            str(data.small.path),
            4,
            1,
            pipelines={"image": [SimpleRGBImageDecoder(), wrap(Views(SMALL))]},
        )


def test_empty_views_have_batches_of_their_own(data):
    one, other = first_batch(data.small, [F.ToTensor(), Views([], [])])

    one.zero_()

    assert_same(other.numpy(), np.stack(data.small.images[:8]))
