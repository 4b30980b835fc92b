"""Each foreign transform gets what it would get in a Dataset. Our conversions are invisible."""

import copy
import functools
import pickle

import albumentations as A
import kornia
import kornia.augmentation as K
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from albumentations.pytorch import ToTensorV2
from ffcv import transforms as F
from PIL import Image, ImageFilter, ImageOps
from support.loading import (
    MEAN,
    STD,
    apply_to_pil,
    assert_same,
    collect,
    first_batch,
    in_python,
    list_runs,
    make_loader,
    to_nchw,
)
from support.operations import PairField
from timm.data.transforms import ToNumpy
from torchvision import tv_tensors
from torchvision.transforms import functional, v2

from ffcv_bridge import Loader, wrap


class MirrorModule(torch.nn.Module):
    def forward(self, images):
        return images.flip(-1)


MIRRORS = {
    "v1": T.RandomHorizontalFlip(1),
    "v1-python": wrap(T.RandomHorizontalFlip(1), compile=False),
    "v2": v2.RandomApply([v2.RandomHorizontalFlip(1)], p=1),
    "functional": functional.hflip,
    "albumentations": A.HorizontalFlip(p=1),
    "albumentations-python": in_python(A.HorizontalFlip(p=1)),
    "drawn-function": T.RandomApply([functional.hflip], p=1),
    "one-of": A.Compose([A.OneOf([A.HorizontalFlip(p=1)], p=1)]),
    "kornia": K.RandomHorizontalFlip(p=1),
    "kornia-sequential": K.AugmentationSequential(K.RandomHorizontalFlip(p=1)),
    "kornia-function": kornia.geometry.hflip,
    "pillow": ImageOps.mirror,
    "partial": functools.partial(Image.Image.transpose, method=Image.FLIP_LEFT_RIGHT),
    "numpy": wrap(np.fliplr, input="numpy"),
    "module": MirrorModule(),
    "sequential": torch.nn.Sequential(torch.nn.Identity(), MirrorModule()),
}


@pytest.mark.slow
@pytest.mark.parametrize("mirror", MIRRORS.values(), ids=MIRRORS)
def test_any_mirror_works_in_any_position(data, mirror):
    mirrored = np.stack(data.small.images[:8])[:, :, ::-1].copy()
    to_image = [F.ToTensor(), F.ToTorchImage()]

    assert_same(first_batch(data.small, [mirror]), mirrored)
    assert_same(
        first_batch(data.small, [mirror, F.RandomHorizontalFlip(0), *to_image]), to_nchw(mirrored)
    )
    images = first_batch(data.small, [*to_image, mirror])
    assert_same(images, to_nchw(mirrored))
    assert images.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.slow
@pytest.mark.parametrize("mirror", [MIRRORS[name] for name in ("v1", "v2", "kornia", "pillow")])
def test_an_hwc_tensor_is_not_mistaken_for_chw(data, mirror):
    images = first_batch(data.small, [F.ToTensor(), mirror, F.ToTorchImage()])

    assert_same(images, to_nchw(data.small.images[:8]).flip(-1))


@pytest.mark.parametrize(
    ("steps", "offered"),
    [
        ([lambda anything: anything], "PIL RGB"),
        ([lambda array: array[::2]], "uint8 HWC array"),
        ([lambda tensor: tensor.float()], "uint8 CHW tensor"),
        ([A.NoOp(), lambda anything: anything], "uint8 HWC array"),
        ([A.NoOp(), lambda image: image.convert("L")], "PIL RGB"),
        ([T.ToTensor(), lambda anything: anything], "float32 CHW tensor"),
        ([K.RandomHorizontalFlip()], "float32 CHW tensor"),
        ([T.RandomErasing(p=0.01)], "uint8 CHW tensor"),
        ([wrap(lambda anything: anything, input="tensor")], "uint8 CHW tensor"),
    ],
)
def test_a_callable_gets_the_first_input_type_that_it_accepts(data, steps, offered):
    assert make_loader(data.small, steps).explain().steps[len(steps)].input == offered


def expect_class(cls):
    def check(sample):
        assert type(sample) is cls
        return sample

    return check


@pytest.mark.slow
@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize(
    "steps",
    [
        [T.Grayscale(), T.Resize(9), T.ToTensor()],
        [lambda image: image.convert("P"), T.Resize(9), lambda image: image.convert("RGB")],
        [np.array, T.Lambda(lambda array: array[::2]), T.ToTensor(), T.ToPILImage()],
        [T.FiveCrop(9), lambda crops: torch.stack([T.ToTensor()(crop) for crop in crops])],
        [v2.ToImage(), expect_class(tv_tensors.Image), v2.ToDtype({tv_tensors.Image: torch.half})],
        [T.ToTensor(), lambda tensor: tensor.permute(1, 2, 0)],
        [T.ToTensor(), torch.flatten],
        [T.ToTensor(), lambda tensor: tensor.mean(0), T.RandomHorizontalFlip(1)],
        [T.Resize(9), ToNumpy()],
    ],
)
def test_a_composition_gives_what_it_gives_in_a_dataset(data, steps, compile):
    recipe = T.Compose(steps)

    images = first_batch(data.small, [recipe], compile=compile)

    assert_same(np.asarray(images), np.stack(apply_to_pil(recipe, data.small.images[:8])))


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps",
    [
        [T.ToTensor()],
        [T.ToTensor(), F.ToTensor(), F.ToTorchImage()],
        [F.ToTensor(), F.ToTorchImage(), T.ToTensor()],
        [T.ToTensor(), F.RandomHorizontalFlip(0), F.ToTensor(), F.ToTorchImage(False)],
        [A.Compose([A.ToFloat(255), ToTensorV2()])],
        [v2.ToDtype(torch.float32, scale=True)],
    ],
)
def test_a_foreign_conversion_yields_contiguous_nchw(data, steps):
    images = first_batch(data.small, steps)

    assert images.is_contiguous()
    torch.testing.assert_close(images, to_nchw(data.small.images[:8]) / 255)


def test_an_array_operation_gets_its_hwc_batch_back(data):
    images = first_batch(data.small, [T.ToTensor(), F.RandomHorizontalFlip(1.0)])

    assert_same(images, np.stack(data.small.images[:8])[:, :, ::-1] / np.float32(255))


@pytest.mark.filterwarnings("error:.*scales do not match")
@pytest.mark.parametrize("normalize", [K.Normalize(MEAN, STD), T.Normalize(MEAN, STD)])
def test_normalised_values_are_not_cast_back_to_uint8(data, normalize):
    images = first_batch(data.small, [K.RandomVerticalFlip(p=1), normalize])

    expected = T.Normalize(MEAN, STD)(to_nchw(data.small.images[:8]).flip(2) / 255)
    torch.testing.assert_close(images, expected)


def test_kornia_warns_of_floats_on_the_uint8_scale(data):
    steps = [F.ToTorchImage(), F.Convert(torch.float32), K.RandomBrightness()]

    with pytest.warns(UserWarning, match="takes floats in 0..1"):
        make_loader(data.small, steps)


def test_a_grey_image_keeps_its_channel_axis(data):
    images = first_batch(data.small, [T.Grayscale(), F.ToTensor(), F.ToTorchImage()])

    assert_same(images[:, 0].numpy(), np.stack(apply_to_pil(T.Grayscale(), data.small.images[:8])))


def test_images_arrive_at_their_stored_size(data):
    def measure(image):
        return np.array([*image.size, np.asarray(image).sum()], np.int64)

    sizes = first_batch(data.mixed, [measure], 16)

    assert sizes.tolist() == [[*image.shape[1::-1], image.sum()] for image in data.mixed.images]


def test_sizes_may_vary_between_python_and_compiled_steps(data):
    steps = [lambda image: image.rotate(30, expand=True), T.Resize(20), ImageOps.invert]
    steps.append(T.CenterCrop(18))

    images = first_batch(data.mixed, steps, 16)

    assert_same(images, np.stack(apply_to_pil(T.Compose(steps), data.mixed.images)))


def test_a_callable_that_returns_a_list_yields_a_tuple_of_batches(data):
    def two_crops(image):
        return [T.ToTensor()(image), image.resize((5, 7))]

    large, small = first_batch(data.small, [two_crops])

    assert_same(large, to_nchw(data.small.images[:8]) / 255)
    assert_same(
        small, np.stack(apply_to_pil(lambda image: image.resize((5, 7)), data.small.images[:8]))
    )


def test_an_unknown_module_gets_the_whole_batch_after_to_torch_image(data):
    class Reverse(torch.nn.Module):
        def forward(self, batch):
            return batch.reshape(8, 3, 32, 32).flip(0)

    images = first_batch(data.small, [F.ToTensor(), F.ToTorchImage(), Reverse()])

    assert_same(images, to_nchw(data.small.images[7::-1]))


def test_other_fields_take_foreign_transforms_too(data):
    pipelines = dict.fromkeys(["image", "tensor", "blob", "json", "pair"])
    pipelines |= {
        "label": [lambda label: int(label[0]) * 2, F.ToTensor(), F.ToDevice("cpu")],
        "weight": [np.sqrt],
        "array": [A.VerticalFlip(p=1)],
    }
    arguments = {"custom_fields": {"pair": PairField}, "batch_size": 24}

    ((labels, weights, arrays),) = Loader(data.everything, pipelines=pipelines, **arguments)

    assert_same(labels, torch.arange(24) * 2)
    assert_same(weights, np.sqrt(np.arange(24)[:, None] / 4))
    assert_same(arrays, next(iter(Loader(data.everything, **arguments)))[3].numpy()[:, ::-1])


@pytest.mark.slow
@pytest.mark.parametrize("compile", [True, False])
def test_changed_settings_take_effect_at_the_next_epoch(data, compile):
    resize, flip = T.Resize(16), T.RandomHorizontalFlip(0)
    loader = make_loader(data.small, [T.Compose([resize, flip]), F.Cutout(0)], compile=compile)
    collect(loader)

    resize.size, flip.p = 24, 1

    assert_same(collect(loader)[5], apply_to_pil(resize, data.small.images[5:6])[0][:, ::-1])


@pytest.mark.slow
def test_the_users_lists_and_transforms_are_not_modified(data):
    class Counter:
        calls = 0

        def __call__(self, image):
            self.calls += 1
            return image

    counter, flip, blur = Counter(), A.HorizontalFlip(p=1), K.RandomGaussianBlur((3, 3), (1, 2))
    steps = [F.RandomResizedCrop([0.5, 1.0], [1.0, 1.0], 32), counter, flip, blur]
    pipelines = {"image": steps}
    before = copy.copy(steps), pickle.dumps((steps[0], flip))

    for _ in range(2):
        list(Loader(data.small.path, 50, pipelines=pipelines))

    assert pipelines == {"image": before[0]}
    assert pickle.dumps((steps[0], flip)) == before[1]
    assert (counter.calls, blur._params) == (0, {})


def test_explain_tells_where_each_step_runs(data):
    recipe = T.Compose([T.Resize(16), v2.RGB(), T.RandomHorizontalFlip()])
    loader = make_loader(data.small, [recipe, F.Cutout(2)])

    plan = loader.explain()

    assert [(step.field, step.name, step.runs, step.reason) for step in plan.steps] == [
        ("image", "Decode", "compiled", None),
        ("image", "Resize", "compiled", None),
        ("image", "RGB", "python", "there is no kernel for it"),
        ("image", "RandomHorizontalFlip", "compiled", None),
        ("image", "Cutout", "ffcv", None),
        ("label", "IntDecoder", "ffcv", None),
        ("label", "ToTensor", "ffcv", None),
        ("label", "Squeeze", "ffcv", None),
    ]
    assert str(plan).splitlines()[4].split()[:5] == [
        "image",
        "RGB",
        "python",
        "PIL",
        "RGB",
    ]
    assert list_runs(make_loader(data.small, [recipe], compile=False))[1:] == ["python"] * 3


def test_a_label_is_passed_as_a_number(data):
    names = {index: index % 7 for index in range(100)}
    pipelines = {"image": None, "label": [lambda label: names[label]]}

    ((labels,),) = Loader(data.small.path, 100, pipelines=pipelines)

    assert_same(labels, torch.arange(100) % 7)


def test_a_rare_branch_also_determines_the_sample_spec(data):
    def seldom_blur(image):
        return image.filter(ImageFilter.BLUR) if np.random.rand() < 0.1 else image

    loader = make_loader(data.small, [A.NoOp(), seldom_blur])

    assert loader.explain().steps[2].input == "PIL RGB"
    assert len(collect(loader)) == 100


def test_a_known_layout_is_not_guessed_again(data):
    steps = [T.CenterCrop(16), torch.nn.PixelUnshuffle(4), T.RandomHorizontalFlip(1)]

    images = first_batch(data.small, [F.ToTensor(), F.ToTorchImage(), *steps])

    assert_same(images, T.Compose(steps)(to_nchw(data.small.images[:8])))


def test_an_overshoot_in_kornia_is_clipped_whatever_the_data(data):
    images = first_batch(data.paged, [K.RandomGaussianNoise(std=0.05, p=1)], 4)

    assert images.dtype == np.uint8
    assert 8 < np.std(images.astype(int) - data.paged.images[:4]) < 14


@pytest.mark.parametrize("before", [[], [F.ToTensor(), F.ToTorchImage()]])
def test_kornia_mixers_get_the_batch_and_keep_its_scale(data, before):
    plain = first_batch(data.small, before or [F.RandomHorizontalFlip(0)], 32)

    mixed = first_batch(data.small, [*before, K.RandomMixUpV2(p=1)], 32)

    assert (mixed.dtype, mixed.shape) == (plain.dtype, plain.shape)
    assert (np.asarray(mixed) != np.asarray(plain)).mean() > 0.5
    assert np.asarray(mixed).mean() == pytest.approx(np.asarray(plain).mean(), rel=0.2)


def test_the_users_class_is_not_mistaken_for_the_librarys_of_that_name(data):
    class Normalize(v2.Transform):
        def transform(self, image, _):
            return ImageOps.flip(image)

        _transform = transform  # Its name before torchvision 0.21.

    assert_same(first_batch(data.small, [Normalize()]), np.stack(data.small.images[:8])[:, ::-1])


def test_a_transform_may_keep_what_it_is_given(data):
    class RepeatFirst:
        first = None

        def __call__(self, array):
            self.first = array if self.first is None else self.first
            return self.first

    loader = make_loader(data.small, [wrap(RepeatFirst(), input="numpy")], 1, num_workers=1)

    assert len({images.tobytes() for images, _ in loader}) == 1


def test_steps_that_the_user_did_not_list_are_not_explained_as_ffcvs(data):
    pipelines = {"image": [F.RandomHorizontalFlip()]}

    plan = Loader(data.small.path, 8, pipelines=pipelines, device="cpu").explain()

    assert [(step.name, step.runs) for step in plan.steps] == [
        ("SimpleRGBImageDecoder", "compiled"),
        ("RandomHorizontalFlip", "ffcv"),
        ("ToDevice", "compiled"),
        ("IntDecoder", "compiled"),
        ("ToTensor", "compiled"),
        ("ToDevice", "compiled"),
    ]


def test_a_tensor_that_a_transform_moves_stays_on_its_device(data):
    images = first_batch(data.small, [wrap(lambda image: image.to("meta"), input="tensor")])

    assert (images.device.type, images.dtype, images.shape[1]) == ("meta", torch.uint8, 3)
