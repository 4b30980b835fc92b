"""What was inferred from the first samples is checked on every later sample."""

import albumentations as A
import kornia.augmentation as K
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from albumentations.pytorch import ToTensorV2
from ffcv import fields
from ffcv import transforms as F
from ffcv.pipeline import PipelineSpec
from PIL import Image
from support.datasets import encode, make_noise, write, write_images
from support.loading import MEAN, STD, assert_same, collect, load_only, make_loader
from support.scenes import to_file
from torchvision import tv_tensors
from torchvision.transforms import v2

from ffcv_bridge import DataError, Decode, Joint, PipelineError, TransformError, wrap

GREY, COLOUR = np.full((6, 7), 9, np.uint8), make_noise(6, 7)
DEEP = np.full((6, 7), 39941, np.uint16)


def load_fifth(folder, usual, odd, *steps):
    samples = [(to_file(Image.fromarray(pixels)),) for pixels in [usual] * 4 + [odd]]
    path = write(folder / "files.beton", samples, file=fields.BytesField())
    return list(load_only(path, {"file": [Decode(), *steps]}, 1))[4][0]


@pytest.mark.parametrize("steps", [[], [F.ToTensor()], [A.Defocus(p=0)], [A.Blur(p=0)]])
@pytest.mark.parametrize(("usual", "odd"), [(GREY, DEEP), (DEEP, GREY)])
def test_a_file_of_another_depth_keeps_its_values(tmp_path, usual, odd, steps):
    assert_same(np.asarray(load_fifth(tmp_path, usual, odd, *steps)), odd[None])


@pytest.mark.parametrize(
    ("odd", "steps"),
    [(COLOUR, []), (COLOUR, [F.ToTorchImage()]), (DEEP, [K.RandomHorizontalFlip()])],
)
def test_a_file_that_the_plan_cannot_take_is_named(tmp_path, odd, steps):
    with pytest.raises(TransformError, match=r"sample 4.*Decode does if it is given a mode"):
        load_fifth(tmp_path, GREY, odd, *steps)


def change_sample_40(data, change, otherwise=lambda image: image):
    odd = data.small.images[40]
    return wrap(
        lambda image: change(image) if np.array_equal(image, odd) else otherwise(image),
        input="numpy",
    )


def test_a_function_that_returns_floats_once_keeps_them(data):
    images = collect(
        make_loader(data.small, [change_sample_40(data, lambda image: image / 255)], 1)
    )

    assert_same(images[40], data.small.images[40] / 255)
    assert_same(images[41], data.small.images[41])


@pytest.mark.parametrize("to_tensor", [[], [F.ToTensor()]])
def test_convert_also_applies_where_the_first_samples_did_not_need_it(data, to_tensor):
    odd = change_sample_40(data, lambda image: image, otherwise=np.float32)

    images = collect(make_loader(data.small, [odd, *to_tensor, F.Convert(torch.float32)], 1))

    assert_same(images[40], np.float32(data.small.images[40]))


CHANGES = {
    "floats": lambda image: image / np.float32(255),
    "channels first": lambda image: image.transpose(2, 0, 1),
    "a tensor": lambda image: torch.from_numpy(image).permute(2, 0, 1),
    "a pair": lambda image: (image, image),
}
NORMALIZE = F.NormalizeImage(np.array(MEAN), np.array(STD), np.float32)


@pytest.mark.parametrize(
    ("change", "steps"),
    [
        ("floats", [K.RandomHorizontalFlip()]),
        ("floats", [wrap(K.RandomHorizontalFlip(), per_sample=False)]),
        ("floats", [F.ToDevice("meta"), NORMALIZE]),
        ("floats", [NORMALIZE]),
        ("channels first", [F.ToTorchImage()]),
        ("channels first", [A.Defocus()]),
        ("channels first", [A.Blur(p=1)]),
        ("a tensor", [wrap(torch.neg, input="tensor")]),
        ("a pair", []),
        ("a pair", [A.Defocus()]),
        ("a pair", [A.Blur()]),
    ],
)
def test_a_result_that_would_be_misread_is_named(data, change, steps):
    loader = make_loader(data.small, [change_sample_40(data, CHANGES[change]), *steps], 1)

    with pytest.raises(TransformError, match=r"samples? 40\b"):
        list(loader)


def write_damaged(folder, damaged, good):
    dataset = write_images(folder / "bad.beton", [encode(make_noise(8, 8))] * (damaged + good))
    with open(dataset.path, "r+b") as file:
        content = file.read().replace(b"\xff\xd8\xff", b"bad", damaged)
        file.seek(0)
        file.write(content)
    return dataset


@pytest.mark.filterwarnings("ignore:Sample")
@pytest.mark.parametrize("os_cache", [True, False])
def test_skipping_goes_past_any_number_of_damaged_samples(tmp_path, os_cache):
    dataset = write_damaged(tmp_path, 300, 2)

    loader = make_loader(dataset, [T.Resize(4)], on_error="skip", os_cache=os_cache)

    assert list(collect(loader)) == [300, 301]


def test_skipping_is_not_the_remedy_when_all_samples_are_damaged(tmp_path):
    with pytest.raises(DataError, match="All 9 samples") as caught:
        make_loader(write_damaged(tmp_path, 9, 0), [T.Resize(4)], on_error="skip")

    assert "skip" not in str(caught.value).rpartition("beton")[2]


def test_new_indices_are_probed_anew(tmp_path):
    samples = [(to_file(Image.fromarray(pixels)),) for pixels in [GREY] * 4 + [COLOUR] * 4]
    path = write(tmp_path / "files.beton", samples, file=fields.BytesField())
    loader = load_only(path, {"file": [Decode()]}, indices=range(4))

    loader.indices = range(4, 8)

    assert_same(next(iter(loader))[0], np.stack([COLOUR] * 4))


BY_CLASS = [
    {torch.Tensor: torch.float32, tv_tensors.Mask: torch.int64, "others": None},
    {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None},
    {tv_tensors.Mask: torch.int32, "others": torch.float16},
]
V2 = [
    lambda: v2.Resize((24, 30)),
    lambda: v2.Pad(2, {tv_tensors.Image: 9, "others": 0}),
    lambda: v2.RandomHorizontalFlip(),
    lambda: v2.ColorJitter(0.3),
    lambda: v2.Grayscale(),
    lambda: v2.PILToTensor(),
    lambda: v2.ToImage(),
    lambda: v2.ToPILImage(),
    lambda: v2.ToPureTensor(),
    lambda: v2.ToDtype(torch.float32, scale=True),
    lambda: v2.Normalize([0.5], [0.2]),
    *(lambda types=types: v2.ToDtype(types, scale=True) for types in BY_CLASS),
]
ALBUMENTATIONS = [
    lambda: A.Resize(24, 30),
    lambda: A.HorizontalFlip(),
    lambda: A.ColorJitter(),
    lambda: A.ToFloat(),
    lambda: A.Normalize(),
    lambda: A.Transpose(p=1),
]
BEFORE = [[], [], [F.ToTensor(), F.ToTorchImage()], [T.PILToTensor()], [v2.ToImage()]]


def describe_batch(data, make_pipelines, compile):
    try:
        batch = next(iter(load_only(data.scenes, make_pipelines(), 4, compile=compile)))
    except PipelineError:
        return "refused"
    return [(type(image), image.dtype, tuple(image.shape)) for image in batch]


def test_a_dtype_per_class_uses_the_class_that_the_library_would_see(data):
    def make_pipelines():
        children = [v2.Resize((8, 8)), v2.PILToTensor(), v2.ToDtype(BY_CLASS[0], scale=True)]
        joint = Joint(v2.Compose(children))
        return {"image": [joint.image], "mask": [Decode(), joint.mask]}

    expected = [(torch.Tensor, torch.float32, (4, 3, 8, 8)), (torch.Tensor, torch.int64, (4, 8, 8))]
    assert describe_batch(data, make_pipelines, True) == expected
    assert describe_batch(data, make_pipelines, False) == expected


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [*range(40), 53, 82, 88])
def test_compiling_changes_no_type_class_or_shape(data, seed):
    random = np.random.default_rng(seed)
    library, table = (A, ALBUMENTATIONS) if seed % 8 > 5 else (v2, V2)
    chosen = [table[0], *random.choice(table, random.integers(1, 5))]
    before = BEFORE[random.integers(len(BEFORE))]
    fields = ["image", *[[], ["mask"], ["mask"], ["mask", "twin"]][seed % 4]]
    ending = [ToTensorV2()] * (library is A and random.random() < 0.5)

    def make_pipelines():
        transform = library.Compose([make() for make in chosen] + ending)
        joint = Joint(transform)
        pipelines = {
            "image": [*before, joint.image if len(fields) > 1 else transform],
            "mask": [Decode(), joint.mask],
            "twin": PipelineSpec("twin", None, [*before, joint.image]),
        }
        return {name: pipelines[name] for name in fields}

    if isinstance(next(iter(before), None), F.ToTensor):  # FFCV's conversions need one size.
        before = [T.CenterCrop(200), *before] if len(fields) == 1 else []
    compiled = describe_batch(data, make_pipelines, True)

    assert compiled == describe_batch(data, make_pipelines, False), make_pipelines()


def test_dicts_are_collated_whatever_the_order_of_their_keys(data):
    def describe(label):
        parts = [("once", label), ("twice", 2 * label)]
        return dict(parts[:: -1 if label[0] % 2 else 1])

    ((batch,),) = load_only(data.small.path, {"label": [describe]}, indices=range(4))

    assert batch["once"].ravel().tolist() == [0, 1, 2, 3]
    assert batch["twice"].ravel().tolist() == [0, 2, 4, 6]
