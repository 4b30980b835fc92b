"""The image's pixels are compiled while its library moves the targets."""

import io
import random

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image
from support.loading import first_batch, load_only
from support.releases import COMPILED_WARPS, LAZY_TENSORS
from support.tracing import (
    assert_equal,
    assert_invisible,
    assert_same_draws,
    is_lazy,
    make_photo,
    read_summary,
)
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

from ffcv_bridge import Dataset, Decode, Joint, PipelineError, TransformError, compile, write

BOXES = [[3.0, 4.0, 40.0, 30.0], [20.0, 10.0, 60.0, 45.0]]


def list_runs(compiled):
    return {step.name: step.runs for step in compiled.explain().steps if step.name != "code"}


@pytest.mark.parametrize("first", [v2.Identity(), v2.ToImage()], ids=["pil", "tensor"])
@LAZY_TENSORS
def test_v2_moves_boxes_and_masks_as_it_would(first):
    geometry = [v2.RandomZoomOut(), v2.RandomIoUCrop(), v2.RandomHorizontalFlip(), v2.Resize(20)]
    steps = v2.Compose([first, *geometry, v2.SanitizeBoundingBoxes(), v2.ToImage()])
    mask = torch.from_numpy(np.array(make_photo(mode="L")) // 64)

    def code(image):
        boxes = tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=(47, 61))
        masks = tv_tensors.Mask(torch.stack([mask, mask]) * 9)
        target = {"boxes": boxes, "labels": torch.tensor([10, 20]), "masks": masks}
        return steps(Image.fromarray(np.array(image)), target)

    runs = list_runs(assert_same_draws(code, tolerance=1))

    assert {runs[type(it).__name__] for it in geometry} == {"compiled"}


GEOMETRY = {
    "crop": lambda: A.RandomCrop(20, 30),
    "safe crop": lambda: A.RandomSizedBBoxSafeCrop(20, 30),
    "resized crop": lambda: A.RandomResizedCrop((20, 30)),
    "longest side": lambda: A.LongestMaxSize([30, 90]),
    "pad": lambda: A.PadIfNeeded(64, 70, position="random"),
    "flip": lambda: A.HorizontalFlip(p=0.8),
    "square": A.D4,
    "affine": lambda: A.Affine((0.8, 1.2), rotate=(-20, 20), p=1),
    "rotate": lambda: A.Rotate(30, p=1),
}


@pytest.mark.parametrize("make", GEOMETRY.values(), ids=GEOMETRY)
@COMPILED_WARPS
def test_a_seeded_compose_gives_the_librarys_values(make):
    def make_compose():
        points = {"bbox_params": A.BboxParams("pascal_voc", ["labels"]), "seed": 7}
        return A.Compose(
            [A.RandomGamma(), make()], keypoint_params=A.KeypointParams("xy"), **points
        )

    compiled, reference, image = compile(make_compose()), make_compose(), np.array(make_photo())
    data = {"image": image, "mask": image[..., 0] // 64, "bboxes": BOXES, "labels": [1, 2]}

    for _ in range(8):
        actual, expected = (it(keypoints=[(30, 20)], **data) for it in (compiled, reference))
        assert_equal(actual.pop("image"), expected.pop("image"), 1)
        assert_equal(actual, expected)
    assert list_runs(compiled)[type(make()).__name__] == "compiled"


def test_colours_are_compiled_beside_boxes():
    colours = [A.CLAHE(p=1), A.RandomGamma(p=1), A.OneOf([A.ColorJitter()], p=1)]
    steps = [*colours, A.HorizontalFlip(p=1), A.Normalize(), ToTensorV2()]
    compiled = compile(A.Compose(steps, A.BboxParams("pascal_voc", ["labels"])))

    result = compiled(image=np.array(make_photo()), bboxes=BOXES, labels=[1, 2])

    np.testing.assert_allclose(result["bboxes"][0], [21, 4, 58, 30], atol=1e-4)
    assert list(list_runs(compiled).values()) == ["compiled"] * 6


def test_parameters_that_a_kernel_drew_are_refused_with_the_remedy():
    compile(A.Compose([gamma := A.RandomGamma(p=1)]))(image=np.array(make_photo()))

    with pytest.raises(TransformError, match="seed"):
        gamma.get_applied_params()["gamma"]


@pytest.mark.parametrize("step", [A.RandomGamma(p=1), A.RandomFog(p=1)], ids=["kernel", "library"])
def test_an_unseeded_compose_differs_between_workers_and_epochs(data, step):
    dataset = Dataset(data.copies.path, A.Compose([step]))
    loader = DataLoader(torch.utils.data.Subset(dataset, range(4)), 2, num_workers=2)

    def load():
        torch.manual_seed(0)
        return torch.cat([images for _ in range(2) for images, _ in loader]).flatten(1)

    assert len(load().unique(dim=0)) == 8
    assert_equal(load(), load())


@pytest.fixture(scope="module")
def write_samples(tmp_path_factory):
    def write_samples(**fields):
        path = tmp_path_factory.mktemp("samples") / "samples.beton"
        write([{"image": make_photo(), **fields}], path)
        return path

    return write_samples


def test_a_dataset_takes_a_compose(write_samples):
    mask, flip = make_photo(mode="L"), A.HorizontalFlip(p=1)
    image, flipped_mask = np.array(make_photo())[:, ::-1], np.array(mask)[:, ::-1]
    with_boxes = A.Compose([flip], A.BboxParams("pascal_voc", ["labels"]))
    target = {"bboxes": BOXES, "labels": [1, 2], "name": "cat"}

    assert_equal(Dataset(write_samples(label=3), A.Compose([flip]))[0], (image, 3))
    assert_equal(Dataset(write_samples(label=3), transforms=flip)[0], (image, 3))
    assert_equal(Dataset(write_samples(seg=mask), transforms=flip)[0], (image, flipped_mask))
    sample = Dataset(write_samples(mask=mask, label=3), transforms=flip)[0]
    assert_equal(sample, {"image": image, "mask": flipped_mask, "label": 3})
    _, moved = Dataset(write_samples(target=target), transforms=with_boxes)[0]
    np.testing.assert_allclose(moved["bboxes"][0], [21, 4, 58, 30], atol=1e-4)
    assert moved["name"] == "cat"


def test_a_dataset_refuses_targets_that_a_compose_would_leave_behind(write_samples):
    with pytest.raises(PipelineError, match="not 'boxes'"):
        Dataset(write_samples(boxes=BOXES), transforms=A.HorizontalFlip())[0]


def test_a_function_of_a_target_gets_a_lazy_image(data):
    def code(image, mask):
        flipped = v2.functional.horizontal_flip(v2.functional.resize(image, [9, 9]))
        return v2.functional.to_image(flipped), int(is_lazy(flipped))

    def load(**options):
        joint = Joint(code)
        pipelines = {"image": [joint.image], "mask": [Decode(), joint.target]}
        with load_only(data.scenes, pipelines, 4, **options) as loader:
            return next(iter(loader))

    (images, were_lazy), (expected, _) = load(), load(compile=False)

    assert_equal(images, expected)
    assert were_lazy.all()


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_pasting_on_a_new_image_is_compiled(mode):
    def code(image):
        canvas = Image.new(mode, (40, 36), "grey")
        canvas.paste(image.resize((30, 20)), (random.randint(-9, 20), random.randint(-9, 20)))
        return canvas.resize((9, 9)), canvas

    compiled = assert_same_draws(code, lambda: make_photo(mode=mode))

    calls, forcing = read_summary(compiled.explain())
    assert "Image.paste" in calls
    assert not forcing


def test_a_jpeg_round_trip_is_read_back_by_kernels():
    def code(image):
        image.save(file := io.BytesIO(), "JPEG", quality=40)
        crop = (again := Image.open(file)).crop((9, 9, 30, 30))
        file.close()
        return crop, again.getpixel((0, 0))

    assert "Image.crop" in read_summary(assert_invisible(code).explain())[0]


def test_two_compositions_with_one_seed_stay_aligned_in_a_loader(data):
    def make():
        return A.Compose([A.RandomCrop(9, 9), A.RandomRotate90(p=1)], seed=7)

    def code(image, both=(make(), make())):  # noqa: B008
        return [each(image=np.array(image))["image"] for each in both]

    first, second = first_batch(data.copies, [code])

    assert_equal(first, second)
    assert len(np.unique(first, axis=0)) == 8


def test_code_that_reads_the_parameters_gets_the_librarys_in_a_loader(data):
    steps = A.Compose([A.RandomCrop(9, 9)])

    def code(image):
        pixels = np.array(image)
        crop = steps(image=pixels)["image"]
        left, top, right, bottom = steps.transforms[0].params["crop_coords"]
        return crop, pixels[top:bottom, left:right]

    assert_equal(*first_batch(data.photos, [code]))
