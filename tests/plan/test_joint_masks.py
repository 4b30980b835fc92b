"""`Joint` on images and masks of differing sizes."""

from itertools import product

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from albumentations.pytorch import ToTensorV2
from ffcv import transforms as F
from ffcv.fields.decoders import CenterCropRGBImageDecoder
from ffcv.pipeline import PipelineSpec
from PIL import Image
from support.datasets import ARRAYS
from support.loading import MEAN, STD, assert_same, list_runs, load_only
from support.releases import COMPILED_DISTORTIONS, COMPILED_ELASTIC, LAZY_TENSORS, is_older
from support.scenes import CLASSES, SCENES
from torchvision import tv_tensors
from torchvision.transforms import v2

from ffcv_bridge import Decode, Joint, PipelineError, TransformError, Views
from ffcv_bridge.adapters.calling.contents import walk


def load(data, transform, mask="mask", before=(), after=(), **arguments):
    joint = Joint(transform)
    pipelines = {"image": [*before, joint.image], mask: [Decode(), joint.mask, *after]}
    return load_only(data.scenes, pipelines, **arguments)


def assert_aligned(images, masks):
    """Wherever a mask is constant around a pixel, the image must have that value."""
    images, masks = np.asarray(images)[..., 0].astype(int), np.asarray(masks).astype(np.uint8)
    assert images.shape == masks.shape
    assert set(np.unique(masks)) == set(CLASSES)
    around = np.ones((7, 7), np.uint8)
    is_inside = np.stack([cv2.erode(mask, around) == cv2.dilate(mask, around) for mask in masks])
    assert (np.abs(images - masks)[is_inside] > 3).mean() < 0.005  # Slivers, and soft edges.


def assert_compiled(loader, compile):
    """Assert that all steps after the decoders are compiled."""
    runs = {*list_runs(loader)[1:], *list_runs(loader, "mask")[1:]}
    assert runs == {"compiled" if compile else "python"}


def unchanged(image, **_):
    return image


STILL = A.RandomBrightnessContrast(0, 0)
RANDOM = {
    "albumentations": lambda: A.Compose(
        [
            A.SmallestMaxSize([64, 80, 96]),
            A.OneOf([A.Sequential([STILL, A.RandomCrop(60, 60)], p=1), A.Rotate(p=1)], p=0.8),
            A.SomeOf([STILL, A.Affine((0.8, 1.2), rotate=(-30, 30)), A.RandomRotate90()], 2),
            A.RandomResizedCrop((64, 64), (0.6, 1)),
            A.HorizontalFlip(),
            A.Pad(4, fill=90, fill_mask=90),
            A.CoarseDropout(fill=7, fill_mask=7),
            A.GridDropout(0.2, fill=7, fill_mask=7),
        ]
    ),
    "albumentations' distortions": lambda: A.Compose(
        [
            A.RandomScale(0.3, p=0.8),
            A.CropAndPad(percent=(-0.1, 0.2), fill=90, fill_mask=90),
            A.Resize(80, 80),
            A.D4(),
            A.OneOf([A.OpticalDistortion(0.9), A.GridDistortion(), A.ElasticTransform(200, 9)], 1),
            A.Perspective((0.1, 0.2), p=0.8),
        ]
    ),
    "v2's distortions": lambda: v2.Compose(
        [
            v2.RandomZoomOut(side_range=(1, 1.3)),
            v2.RandomChoice(
                [
                    v2.RandomResize(60, 90),
                    v2.RandomShortestSize([64, 80]),
                    v2.ScaleJitter((99, 99), (0.8, 1.2)),
                ]
            ),
            v2.RandomCrop(80, pad_if_needed=True),
            v2.RandomPerspective(p=0.8),
            v2.ElasticTransform(150),
        ]
    ),
    "v2": lambda: v2.Compose(
        [
            v2.RandomApply([v2.RandomAdjustSharpness(1), v2.RandomResizedCrop(80, (0.6, 1))]),
            v2.RandomChoice(
                [v2.RandomRotation(30, Image.BILINEAR), v2.RandomAffine(0, (0.2, 0.2))]
            ),
            v2.RandomCrop(72, pad_if_needed=True, fill={"others": 90}),
            v2.RandomOrder([v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()]),
        ]
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "compile"),
    [
        *product(["albumentations", "v2"], [True, False]),
        pytest.param("v2's distortions", True, marks=COMPILED_ELASTIC),
    ],
)
def test_masks_stay_aligned_and_gain_no_class(data, library, compile):
    loader = load(data, RANDOM[library](), compile=compile)

    epochs = [next(iter(loader)) for _ in range(5)]

    for images, masks in epochs:
        assert_aligned(images, masks)
    assert len({np.asarray(masks[2]).tobytes() for _, masks in epochs}) == 5
    runs = {*list_runs(loader), *list_runs(loader, "mask")[1:]}
    has_old_warps = library == "albumentations" and is_older("cv2", "5")
    assert runs == {"compiled"} | (set() if compile and not has_old_warps else {"python"})


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    ["albumentations", pytest.param("albumentations' distortions", marks=COMPILED_DISTORTIONS)],
)
def test_an_image_that_is_resampled_as_its_mask_equals_it(data, recipe):
    transform = RANDOM[recipe]()
    for part in walk(transform):
        if isinstance(part, A.BasicTransform) and "interpolation" in vars(part):
            part.interpolation = cv2.INTER_NEAREST
    loader = load(data, transform)

    for images, masks in (next(iter(loader)) for _ in range(20)):
        assert_same(images[..., 0], masks)
    assert set(list_runs(loader)) == {"compiled"}


@pytest.mark.parametrize(
    "transform",
    [
        A.Compose(
            [
                A.RandomCrop(56, 72),
                A.ElasticTransform(interpolation=cv2.INTER_LANCZOS4, p=1),
                A.Lambda(unchanged),
                A.FancyPCA(0),
                A.Perspective(interpolation=cv2.INTER_LANCZOS4),
                A.HorizontalFlip(),
            ]
        ),
        v2.Compose([v2.RandomCrop(56), v2.ElasticTransform(9, (1, 2)), v2.RandomHorizontalFlip()]),
    ],
)
@LAZY_TENSORS
def test_a_step_that_is_not_compiled_leaves_the_images_others_compiled(data, transform):
    loader = load(data, transform)

    for _ in range(3):
        assert_aligned(*next(iter(loader)))
    runs = {step.name: step.runs for step in loader.explain().steps if step.inside}
    assert (runs["RandomCrop"], runs["ElasticTransform"]) == ("compiled", "python")


@pytest.mark.parametrize("compile", [True, False])
def test_albumentations_gives_what_it_would_in_a_dataset(data, compile):
    pad = A.PadIfNeeded(90, 110, fill_mask=255)
    steps = [pad, A.Resize(50, 47), A.VerticalFlip(p=1), A.Normalize(MEAN, STD), ToTensorV2()]

    ((images, masks),) = loader = load(data, A.Compose(steps), compile=compile)

    expected = [A.Compose(steps)(image=scene.image, mask=scene.mask) for scene in SCENES]
    assert_same(masks, torch.stack([sample["mask"] for sample in expected]))
    assert images.is_contiguous()
    assert_compiled(loader, compile)
    assert images.allclose(torch.stack([sample["image"] for sample in expected]), atol=0.018)


@pytest.mark.parametrize("compile", [True, False])
def test_v2_gives_what_it_would_in_a_dataset(data, compile):
    types = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    pad = v2.Pad(3, {tv_tensors.Image: (9, 8, 7), tv_tensors.Mask: 255})
    steps = [
        v2.Resize((50, 47)),
        v2.ToImage(),
        pad,
        v2.ToDtype(types, True),
        v2.Normalize(MEAN, STD),
    ]
    loader = load(data, v2.Compose(steps), compile=compile)

    ((images, masks),) = loader

    pairs = [(Image.fromarray(scene.image), tv_tensors.Mask(scene.mask)) for scene in SCENES]
    expected = list(zip(*(v2.Compose(steps)(*pair) for pair in pairs), strict=True))
    assert_same(images, torch.stack(expected[0]))
    assert_same(masks, torch.stack(expected[1]))
    assert ("python" in list_runs(loader)) != compile
    assert_compiled(loader, compile)


@pytest.mark.parametrize("library", ["albumentations", "v2"])
def test_masks_of_16_bits_keep_their_values(data, library):
    transform = RANDOM[library]()
    transform.transforms = transform.transforms[:5] if library != "v2" else [v2.RandomCrop(56)]

    ((images, masks),) = load(data, transform, "deep_mask")

    assert set(np.unique(masks)) == set(CLASSES.astype(int) * 257)
    assert_aligned(images, np.asarray(masks) // 257)


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("flip", [A.HorizontalFlip(p=1), v2.RandomHorizontalFlip(1)])
@pytest.mark.parametrize(("name", "axis"), [("mask", 2), ("bands", 3), ("chw", 3)])
def test_masks_from_array_fields_keep_their_axes(data, name, axis, flip, compile):
    joint = Joint(flip)
    pipelines = {"hwc": [joint.image], name: [joint.mask]}

    ((*batches,),) = load_only(data.arrays, pipelines, compile=compile)

    fields = [field for field in ARRAYS if field in pipelines]
    results = dict(zip(fields, map(np.asarray, batches), strict=True))
    assert_same(results["hwc"], ARRAYS["hwc"][:, :, ::-1])
    assert_same(results[name], np.flip(ARRAYS[name], axis))


@pytest.mark.parametrize("compile", [True, False])
def test_masks_of_int64_keep_their_type(data, compile):
    joint = Joint(A.Compose([A.Rotate(), A.Normalize(), ToTensorV2()]))
    pipelines = {"hwc": [joint.image], "mask": [F.Convert(np.int64), joint.mask]}

    ((_, masks),) = load_only(data.arrays, pipelines, compile=compile)

    assert (masks.dtype, masks.shape) == (torch.int64, (8, 8, 10))


@pytest.mark.slow
@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("library", ["albumentations", "v2"])
def test_several_images_and_masks_share_the_draw(data, library, compile):
    joint = Joint(RANDOM[library]())
    pipelines = {"image": [joint.image], "mask": [Decode(), joint.mask], "twin": [joint.image]}
    pipelines["again"] = PipelineSpec("mask", Decode(), [joint.mask])

    ((images, masks, twins, again),) = load_only(data.scenes, pipelines, compile=compile)

    assert_same(twins, images)
    assert_same(again, masks)


def test_members_take_steps_before_and_after(data):
    before, after = (
        [T.RandomVerticalFlip(0), lambda image: image],
        [F.ToTensor(), F.Convert(torch.int64)],
    )

    ((images, masks),) = load(data, RANDOM["albumentations"](), before=before, after=after)

    assert masks.dtype == torch.int64
    assert_aligned(images, masks)


@pytest.mark.parametrize("crop", [A.RandomCrop(48, 48), v2.RandomCrop(48)])
def test_a_function_after_the_joint_gets_a_mask_with_its_stored_axes(data, crop):
    def widen(mask):
        assert mask.shape == (48, 48)
        return torch.as_tensor(mask).long()

    ((images, masks),) = load(data, crop, after=[widen])

    assert_same(masks, torch.from_numpy(images[..., 0]).long())


@pytest.mark.parametrize("resize", [A.Resize(70, 70), v2.Resize(20)])
def test_blending_a_mask_after_the_joint_is_refused(data, resize):
    with pytest.raises(PipelineError, match="blends the classes of a mask"):
        load(data, v2.RandomCrop(48), after=[resize])


def test_a_joint_in_views_draws_for_each_view(data):
    joint = Joint(A.RandomCrop(48, 48))
    pipelines = {
        "image": [Views([], []), joint.image],
        "mask": [Decode(), Views([], []), joint.mask],
    }

    ((images, masks),) = load_only(data.scenes, pipelines)

    assert (masks[0] != masks[1]).any()
    assert_same(np.stack(images)[..., 0], np.stack(masks))


def test_the_users_own_code_is_called_as_v2_would_be(data):
    def crop(image, mask):
        assert (type(image), type(mask), mask.ndim) == (Image.Image, tv_tensors.Mask, 2)
        return v2.RandomCrop(56)(image, mask)

    assert_aligned(*next(iter(load(data, crop))))


@pytest.mark.slow
@pytest.mark.parametrize("compile", [True, False])
def test_draws_depend_on_neither_batch_size_nor_workers(data, compile):
    (whole,) = load(data, RANDOM["albumentations"](), compile=compile)
    parts = load(data, RANDOM["albumentations"](), compile=compile, batch_size=5, num_workers=1)

    for expected, pieces in zip(whole, zip(*parts, strict=True), strict=True):
        assert_same(np.concatenate(pieces), expected)


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("resize", [A.Resize(32, 32), v2.Resize((32, 32))])
def test_a_mask_of_another_size_is_refused(data, resize, compile):
    with pytest.raises(TransformError, match="sample 9 is 66 x 100 pixels here, but 67 x 100 in"):
        list(load(data, resize, "odd_mask", compile=compile))
    with pytest.raises(PipelineError, match="inside the Joint, not before it"):
        load(data, resize, before=[CenterCropRGBImageDecoder((32, 32), 1)], compile=compile)


def test_misuse_gets_a_clear_error(data):
    first, second, v1 = Joint(A.NoOp()), Joint(A.NoOp()), Joint(T.RandomHorizontalFlip())
    mistakes = {
        r"\.mask of a Joint whose \.image is in no list": {"mask": [Decode(), first.mask]},
        "returns an image or an array": {"image": [first.image], "boxes": [first.mask]},
        "List one of its members": {"image": [first]},
        r"Use torchvision\.transforms\.v2": {"image": [v1.image], "mask": [Decode(), v1.mask]},
        "the same order in all lists": {
            "image": [first.image, second.image],
            "mask": [Decode(), second.mask, first.mask],
        },
    }

    for message, pipelines in mistakes.items():
        with pytest.raises(PipelineError, match=message):
            load_only(data.scenes, pipelines)
    with pytest.raises(PipelineError, match="Put several in a Compose"):
        Joint([A.NoOp()])
