"""The user's own code in a `Loader`."""

import gc
import random

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv.loader import OrderOption
from PIL import Image, ImageFilter, ImageOps
from support.datasets import encode, write_images
from support.loading import (
    collect,
    finish_script,
    first_batch,
    in_python,
    load_only,
    make_loader,
    start_script,
)
from support.releases import LAZY_TENSORS
from support.tracing import assert_equal, is_lazy, list_inner, read_summary
from torch.utils.data import default_collate
from torchvision import tv_tensors

from ffcv_bridge import DataError, Decode, Joint, TransformError, Views
from ffcv_bridge.cli.diagnostics.planning import format_passes
from ffcv_bridge.lazy.records import Record
from ffcv_bridge.utils.trees import copy_sample

LARGE = T.Compose([T.Resize(40), T.CenterCrop(32)])
FINISH = T.Compose([T.ToTensor(), T.Normalize(0.4, 0.2)])


def share_a_crop(image):
    crop = LARGE(image)
    return [FINISH(crop), FINISH(ImageOps.invert(crop)), FINISH(crop.resize((9, 9)))]


def change_tensors(image):
    tensor = FINISH(LARGE(image))
    before = tensor.clone()
    tensor[:, :4] = 0
    return tensor, before, tensor, tensor.flip(-1), tensor[1:]


RESULTS = {
    "tensor": lambda image: FINISH(LARGE(image)),
    "shared": share_a_crop,
    "changed": change_tensors,
    "dict": lambda image: {"views": share_a_crop(image), "one": FINISH(LARGE(image)), "n": 1},
    "stacked": lambda image: torch.stack(share_a_crop(image)[:2]),
    "unused": lambda image: [FINISH(LARGE(image.rotate(n))) for n in (0, 9, 20)][::-2],
}


def as_tuples(tree):
    if isinstance(tree, dict):
        return {name: as_tuples(each) for name, each in tree.items()}
    return tuple(map(as_tuples, tree)) if isinstance(tree, list | tuple) else tree


@pytest.mark.parametrize("code", RESULTS.values(), ids=RESULTS)
def test_results_are_a_data_loaders(data, code):
    expected = default_collate([code(Image.fromarray(each)) for each in data.photos.images])

    with make_loader(data.photos, [code], 24) as loader:
        for _ in range(2):  # The second epoch decodes only what it needs.
            assert_equal(next(iter(loader))[0], as_tuples(expected))
        assert {runs for _, runs in list_inner(loader.explain())} == {"compiled"}


class Remembering:
    """Returns the first tensor that it ever made, and changes each one later."""

    def __init__(self):
        self.first = self.last = None

    def __call__(self, image):
        if self.last is not None:
            self.last.fill_(7)
        self.last = FINISH(LARGE(image))
        if self.first is None:
            self.first = FINISH(LARGE(image.point(lambda _: 51)))
        return self.last, self.first


def test_a_kept_tensor_is_not_part_of_a_batch(data):
    with make_loader(data.photos, [Remembering()], 4) as loader:
        for (last, first), labels in loader:
            images = [Image.fromarray(data.photos.images[each]) for each in labels]
            assert_equal(last, torch.stack([FINISH(LARGE(each)) for each in images]))
            assert first.unique().tolist() == [-1]
            first.zero_()


@LAZY_TENSORS
def test_a_result_is_still_lazy_when_the_code_returns_it(data):
    def code(image):
        views = torch.stack([FINISH(LARGE(image)), FINISH(LARGE(image)).mul_(2)])
        return views, is_lazy(views)

    views, were_lazy = first_batch(data.photos, [code], 24)

    assert_equal(views, torch.stack([code(Image.fromarray(it))[0] for it in data.photos.images]))
    assert were_lazy.all()


class Surprising:
    """Returns two views in order, but does something else with them for the seventh sample."""

    def __init__(self, surprise):
        self.surprise, self.calls, self.kept = surprise, 0, []

    def __call__(self, image):
        self.calls += 1
        for each in self.kept:
            assert self.calls == 8 or (each == 7).all()
            each[...] = 7
        views = [FINISH(LARGE(image)), FINISH(LARGE(ImageOps.invert(image)))]
        return self.surprise(self.kept, *views) if self.calls == 7 else views


SURPRISES = {
    "swapped": lambda kept, a, b: [b, a],
    "twice": lambda kept, a, b: [b, b],
    "transposed": lambda kept, a, b: [a.transpose(1, 2), b.transpose_(1, 2)],
    "computed": lambda kept, a, b: [b + 1, a + 1],
    "kept": lambda kept, a, b: kept.append(a) or [a, b],
    "kept_array": lambda kept, a, b: kept.append(b[1:].numpy()) or [a, b],
}


@pytest.mark.parametrize("surprise", SURPRISES.values(), ids=SURPRISES)
def test_memory_of_the_batch_behaves_as_the_codes_own(data, surprise):
    code = Surprising(surprise)
    expected = default_collate(
        [copy_sample(code(Image.fromarray(it))) for it in data.photos.images]
    )

    with make_loader(data.photos, [Surprising(surprise)], 4, num_workers=1) as loader:
        for _ in range(2):
            batches = [views for views, _ in loader]
            assert_equal([torch.cat(each) for each in zip(*batches, strict=True)], expected)


def test_steps_on_pillow_fuse_with_their_neighbours(data):
    steps = [lambda image: image.convert("RGB"), *LARGE.transforms, ImageOps.invert, FINISH]

    actual = first_batch(data.photos, steps)
    passes = format_passes(data.photos.path, {"image": steps})

    assert_equal(actual, first_batch(data.photos, steps, compile=False))
    assert "RunProgram" not in passes["synchronize"]
    assert passes["synchronize"].count("CallInWorkers") == 1


class RandomViews:
    def __init__(self):
        self.crop = T.Compose([T.RandomResizedCrop(16), T.ColorJitter(0.4), T.PILToTensor()])

    def __call__(self, image):
        blurred = image.filter(ImageFilter.GaussianBlur(random.random() + np.random.rand()))
        return torch.stack([self.crop(image), self.crop(blurred)])


def test_draws_are_keyed(data):
    def load(epoch=0, **options):
        with make_loader(data.copies, [RandomViews()], **options) as loader:
            loader.set_epoch(epoch)
            return np.stack([each for _, each in sorted(collect(loader).items())])

    first = load()

    assert_equal(load(batch_size=5, num_workers=1, order=OrderOption.RANDOM), first)
    views = np.concatenate([first, load(epoch=1), load(seed=1)]).reshape(384, -1)
    assert len(np.unique(views, axis=0)) == 384


def holds_real_objects(image):
    return float(
        vars(image).keys() == vars(image.copy()).keys() == vars(Image.new("L", (1, 1))).keys()
    )


def test_compile_false_turns_it_off(data):
    def load(step, **options):
        with make_loader(data.small, [step], **options) as loader:
            return next(iter(loader))[0].unique().tolist(), list_inner(loader.explain())

    def code(image):
        return holds_real_objects(LARGE(image))

    assert load(code) == ([0], [("Resize", "compiled"), ("CenterCrop", "compiled")])
    assert load(code, compile=False) == load(in_python(code)) == ([1], [])


@LAZY_TENSORS
def test_explain_lists_the_inner_transforms_and_what_needs_pixels(data):
    elastic = T.ElasticTransform()

    def code(image):
        image = ImageOps.solarize(LARGE(image)).filter(ImageFilter.SHARPEN)
        return elastic(image.resize((30, 30)))

    with make_loader(data.photos, [code]) as loader:
        plan = loader.explain()

    assert sorted(list_inner(plan)) == [
        ("CenterCrop", "compiled"),
        ("ElasticTransform", "python"),
        ("Resize", "compiled"),
    ]
    assert {step.inside for step in plan.steps} == {None, "code"}
    assert read_summary(plan) == [{"Image.resize", "ImageOps.solarize"}, {"Image.filter"}]


def test_it_works_in_views_and_after_decode(data):
    code = RESULTS["tensor"]
    views = first_batch(data.photos, [Views(code, [ImageOps.invert, code])])

    assert_equal(views[0], first_batch(data.photos, [LARGE, FINISH]))
    assert_equal(views[1], first_batch(data.photos, [T.RandomInvert(1), LARGE, FINISH]))
    steps = {"file": [Decode("RGB"), code]}
    ours, plain = (load_only(data.files.mixed, steps, compile=each) for each in (True, False))
    with ours, plain:
        assert_equal(next(iter(ours)), next(iter(plain)))


def test_albumentations_with_a_mask_is_compiled_inside_a_joint(data):
    aug = A.Compose([A.RandomCrop(16, 16), A.HorizontalFlip()])

    def code(image, mask):
        pixels = image.permute(1, 2, 0).numpy()
        result = aug(image=pixels, mask=pixels[..., 0].copy())
        return tv_tensors.Image(result["image"].transpose(2, 0, 1)), tv_tensors.Mask(result["mask"])

    joint = Joint(code)
    pipelines = {"image": [joint.image], "mask": [Decode(), joint.mask]}
    with load_only(data.scenes, pipelines, 4) as loader:
        (images, masks), rows = next(iter(loader)), list_inner(loader.explain())

    assert rows == [("RandomCrop", "compiled"), ("HorizontalFlip", "compiled")]
    np.testing.assert_array_equal(images[..., 0], masks)


def test_an_error_names_the_step_and_the_sample(data):
    crop = T.RandomCrop(90)

    def code(image):
        return crop(image)

    with pytest.raises(TransformError, match=r"(?s)code.*sample 6.*crop size"):
        first_batch(data.mixed, [code])


def swallow_errors(image):
    try:
        return np.array(image.resize((8, 8)))
    except Exception:
        return np.zeros((8, 8, 3), np.uint8)


DECODING = {
    "top": lambda image: image.crop((0, 0, 8, 8)),
    "unused": lambda image: image.width,
    "caught": swallow_errors,
    "views": share_a_crop,
}


@pytest.fixture(scope="module")
def damaged(data, tmp_path_factory):
    files = [encode(data.photos.images[0])] * 8
    dataset = write_images(tmp_path_factory.mktemp("damaged") / "damaged.beton", files)
    content = np.memmap(dataset.path)
    end = bytes(content).find(files[0]) + 6 * len(files[0])
    content[end - 900 : end] = 0
    return dataset


@pytest.mark.parametrize("code", DECODING.values(), ids=DECODING)
def test_a_damaged_jpeg_is_still_named_or_skipped(damaged, code):
    with pytest.raises(DataError, match=r"(?i)sample 5"):
        first_batch(damaged, [code])
    with make_loader(damaged, [code], on_error="skip") as loader, pytest.warns(match="ample 5"):
        assert next(iter(loader))[1].tolist() == [0, 1, 2, 3, 4, 6, 7]


@pytest.mark.slow
def test_a_worker_needs_no_library_for_the_conversions_after_a_function(data, tmp_path):
    script = """
        import os, sys
        import torchvision.transforms as T
        from ffcv_bridge import Loader

        def shrink(image, main=os.getpid()):
            if os.getpid() != main:
                print("imported:", "torchvision" in sys.modules)
            return image.resize((4, 4))

        steps = [shrink, T.ToTensor(), T.Normalize(0.5, 0.25)]
        list(Loader(sys.argv[1], 4, 1, pipelines={"image": steps}))
    """

    lines = finish_script(start_script(tmp_path, script, data.small.path)).splitlines()

    assert set(lines) == {"imported: False"}


def test_the_records_of_earlier_epochs_are_freed(data):
    def count_records():
        gc.collect()
        return sum(type(each) is Record for each in gc.get_objects())

    steps = T.Compose([T.RandomResizedCrop(16), T.ToTensor()])
    with make_loader(data.copies, [lambda image: steps(image)], 64) as loader:
        counts = [len(list(loader)) and count_records() for _ in range(4)]

    assert counts[3] <= counts[1]
