"""Whole records: parsed values, a `Joint`'s `.target`, and batches whose samples differ in size."""

import io
import json
import random
import warnings

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv import fields
from ffcv import transforms as F
from ffcv.fields.decoders import BytesDecoder
from ffcv.pipeline import PipelineSpec
from PIL import Image, ImageDraw, ImageOps
from support.datasets import write
from support.loading import assert_same, load_only
from support.scenes import CLASSES, SCENES, to_file, with_palette
from torch.nn.utils.rnn import pad_sequence
from torchvision import tv_tensors
from torchvision.transforms import v2

from ffcv_bridge import DataError, Decode, Joint, PipelineError, TransformError, wrap
from ffcv_bridge.cli.diagnostics.baseline import Baseline

AS_LIST = wrap(list, per_sample=False)
CAPTIONS = [" ".join(["cat"] * (1 + index % 4)) for index in range(len(SCENES))]
TARGETS = [
    {"id": index, "boxes": scene.boxes, "size": list(scene.mask.shape), "note": None}
    for index, scene in enumerate(SCENES)
]
STACKS = [scene.mask == CLASSES[1 : len(scene.boxes) + 1, None, None] for scene in SCENES]


def to_array_file(array, save):
    save(file := io.BytesIO(), array)
    return np.frombuffer(file.getvalue(), np.uint8)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    columns = {
        "image": (fields.RGBImageField(), [scene.image for scene in SCENES]),
        "target": (fields.JSONField(), TARGETS),
        "caption": (fields.JSONField(), CAPTIONS),
        "index": (fields.IntField(), range(12)),
        "angle": (fields.FloatField(), [7.5 * index for index in range(12)]),
        "mask": (fields.BytesField(), [to_file(with_palette(scene.mask)) for scene in SCENES]),
        "grey": (fields.BytesField(), [to_file(Image.fromarray(scene.mask)) for scene in SCENES]),
        "large": (
            fields.RGBImageField(),
            [scene.image.repeat(2, 0).repeat(2, 1) for scene in SCENES],
        ),
        "npy": (fields.BytesField(), [to_array_file(stack, np.save) for stack in STACKS]),
        "npz": (
            fields.BytesField(),
            [to_array_file(stack, np.savez_compressed) for stack in STACKS],
        ),
        "cut": (
            fields.BytesField(),
            [to_array_file(np.full(2, n), np.save)[: -1 if n == 5 else None] for n in range(12)],
        ),
    }
    samples = list(zip(*(values for _, values in columns.values()), strict=True))
    types = {name: field for name, (field, _) in columns.items()}
    return write(tmp_path_factory.mktemp("records") / "records.beton", samples, **types)


def parse(content):
    return json.loads(bytes(content).rstrip(b"\0"))


def load(path, **pipelines):
    (batch,) = load_only(path, pipelines)
    return batch if len(batch) > 1 else batch[0]


def assert_same_lists(actual, expected):
    assert type(actual) is list
    for own, wanted in zip(actual, expected, strict=True):
        assert_same(own, wanted)


def pad_images(images):
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    batch = torch.zeros(len(images), 3, height, width)
    for padded, image in zip(batch, images, strict=True):
        padded[:, : image.shape[1], : image.shape[2]] = image
    return batch


def test_decode_gives_parsed_json_and_numbers(path):
    targets, captions, indices, angles = load(
        path, **{name: [Decode()] for name in ("target", "caption", "index", "angle")}
    )

    assert (targets, captions) == (TARGETS, CAPTIONS)
    assert_same(indices, torch.arange(12))
    assert_same(angles, torch.arange(12, dtype=torch.float64) * 7.5)


def test_a_function_after_decode_gets_the_value(path):
    ids, captions, indices, angles = load(
        path,
        target=[Decode(), lambda target: target["id"], F.Convert(torch.int16)],
        caption=[Decode(), lambda caption: f"a photo of {caption}"],
        index=[Decode(), repr],
        angle=[Decode(), lambda angle: [type(angle).__name__]],
    )

    assert_same(ids, torch.arange(12, dtype=torch.int16))
    assert captions == [f"a photo of {caption}" for caption in CAPTIONS]
    assert (indices, angles) == (list(map(repr, range(12))), [["float"]] * 12)


@pytest.mark.parametrize("steps", [[], [np.copy]])
@pytest.mark.parametrize("field", ["npy", "npz"])
def test_decode_gives_arrays_of_any_shape(path, field, steps):
    assert_same_lists(load(path, **{field: [Decode(), *steps, AS_LIST]}), STACKS)


def test_a_function_on_an_array_decides_its_axes(path):
    steps = [Decode(), lambda masks: masks[:, :20, :30].transpose(1, 2, 0)]

    ((batch,),) = load_only(path, {"npy": steps}, indices=[2, 5])

    assert_same(batch, np.stack([STACKS[n][:, :20, :30].transpose(1, 2, 0) for n in (2, 5)]))


def test_a_damaged_array_is_named_or_skipped(path):
    pipelines = {"caption": [Decode()], "index": [Decode()], "cut": [Decode()]}
    with pytest.raises(DataError, match=r"Sample 5 of .* in field 'cut'"):
        list(load_only(path, pipelines))

    with pytest.warns(UserWarning, match="left out"):
        ((captions, indices, arrays),) = load_only(path, pipelines, on_error="skip")

    assert captions == CAPTIONS[:5] + CAPTIONS[6:]
    assert indices.tolist() == arrays[:, 0].tolist() == [n for n in range(12) if n != 5]


def flip_like_detr(image, target):
    boxes = torch.tensor(target["boxes"], dtype=torch.float32).reshape(-1, 4)
    if is_flipped := random.random() < 0.5:
        image = ImageOps.mirror(image)
        boxes[:, [0, 2]] = image.width - boxes[:, [2, 0]]
    return T.ToTensor()(image), {**target, "boxes": boxes, "is_flipped": is_flipped}


@pytest.mark.parametrize("compile", [True, False])
def test_a_function_gets_the_whole_target_and_a_collator_pads(path, compile):
    joint = Joint(flip_like_detr)
    pipelines = {
        "image": [joint.image, wrap(pad_images, per_sample=False)],
        "target": [joint.target],
    }

    ((images, targets),) = load_only(path, pipelines, compile=compile)

    expected = []
    for scene, stored, target in zip(SCENES, TARGETS, targets, strict=True):
        image = T.ToTensor()(scene.image)
        expected.append(image.flip(2) if target["is_flipped"] else image)
        assert [target[key] for key in ("id", "size", "note")] == [
            stored["id"],
            stored["size"],
            None,
        ]
        assert len(target["boxes"]) == len(scene.boxes)
        for value, (x0, y0, x1, y1) in zip(CLASSES[1:], target["boxes"].int(), strict=False):
            assert (expected[-1][:, y0:y1, x0:x1] == value / np.float32(255)).all()
    assert_same(images, pad_images(expected))
    assert {target["is_flipped"] for target in targets} == {False, True}


def make_tv_target(target):
    boxes = torch.tensor(target["boxes"]).reshape(-1, 4)
    boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=tuple(target["size"]))
    masks, mask = STACKS[target["id"]], SCENES[target["id"]].mask
    return {"boxes": boxes, "masks": tv_tensors.Mask(masks), "pil": Image.fromarray(mask)}


def test_a_target_keeps_its_classes_between_steps(path):
    first, second = Joint(v2.RandomHorizontalFlip(1)), Joint(v2.RandomVerticalFlip(1))

    with warnings.catch_warnings(action="error"):
        images, targets = load(
            path,
            image=[first.image, second.image, AS_LIST],
            target=[make_tv_target, first.target, second.target, dict],
        )

    assert_same_lists(images, [scene.image[::-1, ::-1] for scene in SCENES])
    for stored, target in zip(TARGETS, targets, strict=True):
        expected = second.transform(first.transform(make_tv_target(stored)))
        assert_same(target["boxes"], expected["boxes"])
        assert_same(target["masks"], expected["masks"])
        assert target["boxes"].canvas_size == tuple(stored["size"])
        assert target["pil"] == expected["pil"]


def test_library_transforms_inside_the_function_are_compiled(path):
    resize, convert = T.Resize((20, 30)), T.ToTensor()
    joint = Joint(lambda image, large: (convert(resize(image)), {"large": resize(large)}))
    loader = load_only(path, {"image": [joint.image], "large": [joint.target]}, 4)

    for number, (images, targets) in enumerate(loader):
        for scene, image, target in zip(SCENES[4 * number :], images, targets, strict=False):
            large = Image.fromarray(scene.image.repeat(2, 0).repeat(2, 1))
            assert_same(image, convert(resize(Image.fromarray(scene.image))))
            assert target == {"large": resize(large)}

    assert ("Resize", "compiled") in [(step.name, step.runs) for step in loader.explain().steps]


def test_bare_boxes_keep_their_format(path):
    joint = Joint(v2.RandomHorizontalFlip(1))
    steps = [lambda target: make_tv_target(target)["boxes"], joint.target, AS_LIST]

    _, boxes = load(path, image=[joint.image, AS_LIST], target=steps)

    assert boxes[1].tolist() == [[91 - 24, 6, 91 - 4, 30]]


@pytest.mark.parametrize("decode", [[], [Decode()]])
@pytest.mark.parametrize(("field", "mode"), [("mask", "P"), ("grey", "L")])
def test_a_mask_arrives_as_a_pil_image(path, field, mode, decode):
    def crop(image, mask):
        assert (image.mode, mask.mode) == ("RGB", mode)
        return image.crop((3, 5, 43, 35)), mask.crop((3, 5, 43, 35))

    joint = Joint(crop)

    images, masks = load(path, image=[joint.image], **{field: [*decode, joint.target]})

    assert_same(masks, np.stack([scene.mask[5:35, 3:43] for scene in SCENES]))
    assert_same(images[..., 0], masks)


def test_a_second_image_can_have_another_size(path):
    def crop_pair(small, large):
        left, top = random.randrange(30), random.randrange(30)
        box = left, top, left + 24, top + 24
        return T.PILToTensor()(small.crop(box)), T.PILToTensor()(
            large.crop([2 * side for side in box])
        )

    joint = Joint(crop_pair)

    small, large = load(path, image=[joint.image], large=[joint.target])

    assert (small.shape, bool(small.any())) == ((12, 3, 24, 24), True)
    assert_same(large, small.repeat_interleave(2, 2).repeat_interleave(2, 3))


def test_several_targets_are_arguments_in_the_order_of_their_fields(path):
    joint = Joint(lambda image, angle, masks: (image.rotate(angle), -angle, masks[:, ::-1]))

    images, angles, masks = load(
        path, npz=[joint.target, AS_LIST], angle=[joint.target], image=[joint.image, AS_LIST]
    )

    rotated = [Image.fromarray(scene.image).rotate(7.5 * n) for n, scene in enumerate(SCENES)]
    assert_same_lists(images, map(np.array, rotated))
    assert angles.tolist() == [-7.5 * index for index in range(12)]
    assert_same_lists(masks, [stack[:, ::-1] for stack in STACKS])


@pytest.mark.parametrize(
    ("transform", "others", "message"),
    [
        (lambda image, target: image, {}, r"for each of its arguments: \(image, target\)"),
        (A.HorizontalFlip(), {}, r"takes no whole target\. Use \.mask and \.boxes"),
        (T.RandomHorizontalFlip(), {}, "it takes only an image"),
        (flip_like_detr, {"large": "image"}, r"further \.image .* Use \.target here too"),
    ],
)
def test_misuse_of_a_target_gets_a_clear_error(path, transform, others, message):
    joint, roles = Joint(transform), {"image": "image", "target": "target", **others}

    with pytest.raises(PipelineError, match=message):
        load_only(path, {name: [getattr(joint, role)] for name, role in roles.items()})


@pytest.mark.parametrize(
    ("steps", "convert"),
    [
        ([], np.asarray),
        ([T.RandomVerticalFlip(1)], lambda image: image[::-1]),
        ([T.ToTensor()], T.ToTensor()),
        ([lambda image: image.copy(), F.ToTensor()], torch.from_numpy),
        ([F.ToTensor(), F.ToTorchImage()], lambda image: torch.from_numpy(image).permute(2, 0, 1)),
    ],
)
def test_differing_sizes_reach_a_function_as_a_list(path, steps, convert):
    assert_same_lists(
        load(path, image=[*steps, AS_LIST]), [convert(scene.image) for scene in SCENES]
    )


def name_type(batch):
    return type(batch).__name__


@pytest.mark.parametrize(
    ("steps", "indices", "expected"),
    [
        ([wrap(name_type, per_sample=False)], [0, 1, 2, 2], "list"),
        ([wrap(name_type, per_sample=False)], [2, 2, 2, 2, 2, 1], "list"),
        ([F.ToTensor(), wrap(name_type, per_sample=False)], [0, 1, 2, 2], "list"),
        ([T.Resize((8, 8)), wrap(name_type, per_sample=False)], [0, 1, 2, 2], "ndarray"),
        ([T.Resize((8, 8)), wrap(name_type, input="list")], [0, 1, 2, 2], "list"),
        (
            [T.Resize((8, 8)), wrap(lambda samples: name_type(samples + []), per_sample=False)],  # noqa: RUF005
            [0, 1],
            "list",
        ),
    ],
)
def test_all_batches_reach_a_function_in_one_form(path, steps, indices, expected):
    loader = load_only(path, {"image": steps}, 2, indices=indices)

    assert {name for (name,) in loader} == {expected}


@pytest.mark.parametrize("indices", [[0, 0], [0, 1, 2, 2]])
@pytest.mark.parametrize(
    "nest", [lambda image: {"pixels": image}, lambda image: (image, image.shape)]
)
def test_list_keeps_nested_samples_apart_even_if_their_sizes_agree(path, indices, nest):
    loader = load_only(path, {"image": [np.array, nest, AS_LIST]}, 2, indices=indices)

    samples = [sample for (batch,) in loader for sample in batch]

    np.testing.assert_equal(samples, [nest(SCENES[index].image) for index in indices])


@pytest.mark.parametrize("first", [lambda views: views[0], lambda views: np.mean(views, axis=0)])
def test_a_function_for_stacked_views_gets_them(path, first):
    steps = [T.Resize((8, 8)), lambda image: (image, image), wrap(first, per_sample=False)]

    assert load(path, image=steps).shape == (12, 8, 8, 3)


def test_padding_works_although_the_first_samples_are_alike(path):
    loader = load_only(
        path, {"grey": [T.ToTensor(), wrap(pad_images, per_sample=False)]}, 4, indices=[0] * 5 + [1]
    )

    assert [batch.shape[2:] for (batch,) in loader] == [(60, 100), (67, 100)]


def test_a_wrong_declared_shape_is_not_excused_by_a_list(path):
    with pytest.raises(PipelineError, match=r"was told shape=\(1, 2\)"):
        load(path, image=[wrap(lambda batch: batch, per_sample=False, shape=(1, 2))])


def test_dicts_of_differing_sizes_reach_a_function_as_a_list(path):
    def count_rows(samples):
        return [len(sample["rows"]) for sample in samples]

    steps = [lambda image: {"rows": np.array(image)}, wrap(count_rows, per_sample=False)]

    assert load(path, image=steps) == [len(scene.image) for scene in SCENES]


@pytest.mark.parametrize("batch_size", [1, 12])
def test_a_tokenizer_always_gets_a_list(path, batch_size):
    def pad(samples):
        return pad_sequence([torch.tensor(sample["ids"]) for sample in samples], batch_first=True)

    steps = [Decode(), lambda text: {"ids": list(map(len, text.split()))}]
    loader = load_only(path, {"caption": [*steps, wrap(pad, per_sample=False)]}, batch_size)

    rows = [row[row > 0].tolist() for (batch,) in loader for row in batch]
    assert rows == [[3] * (1 + index % 4) for index in range(12)]


@pytest.mark.parametrize("function", [lambda batch: batch / 2, lambda batch: batch * 2])
def test_a_function_that_cannot_take_a_list_is_refused_differing_sizes(path, function):
    with pytest.raises(TransformError, match="Give them one type and size"):
        load(path, image=[wrap(function, per_sample=False)])


@pytest.mark.parametrize(
    "steps",
    [
        [Decode(), lambda target: torch.tensor(target["boxes"]).reshape(-1, 4)],
        [BytesDecoder(), lambda content: {"boxes": parse(content)["boxes"]}],
    ],
)
def test_annotations_of_differing_lengths_get_a_remedy_that_works(path, steps):
    with pytest.raises(TransformError, match='input="list"') as caught:
        load(path, target=steps)

    assert "Resize" not in str(caught.value)
    listed = [
        target["boxes"] if type(target) is dict else target
        for target in load(path, target=[*steps, AS_LIST])
    ]
    assert list(map(len, listed)) == [len(scene.boxes) for scene in SCENES]


@pytest.mark.parametrize("wrapper", [lambda step: step, wrap, T.Lambda])
def test_a_first_transform_gets_the_value_without_decode(path, wrapper):
    ids, captions, names, areas, counts = load(
        path,
        target=[wrapper(lambda target: target["id"])],
        caption=[wrapper(lambda caption: f"a {caption}")],
        index=[wrapper(lambda index: f"class {index}")],
        mask=[wrapper(lambda mask: np.count_nonzero(mask))],
        npz=[wrapper(len)],
    )

    assert ids.tolist() == list(range(12))
    assert captions == [f"a {caption}" for caption in CAPTIONS]
    assert list(names) == [f"class {index}" for index in range(12)]
    assert areas.tolist() == [np.count_nonzero(scene.mask) for scene in SCENES]
    assert counts.tolist() == list(map(len, STACKS))


def test_a_function_for_the_bytes_of_a_file_gets_them(path):
    assert load(path, npy=[lambda content: len(np.load(io.BytesIO(content)))]).tolist() == list(
        map(len, STACKS)
    )


def test_a_function_for_the_bytes_of_json_is_told_of_the_decoder(path):
    with pytest.raises(PipelineError, match=r"start the list with BytesDecoder\(\)"):
        load(path, caption=[parse])

    assert list(load(path, caption=[BytesDecoder(), parse])) == CAPTIONS
    assert list(map(parse, load(path, caption=[F.ToTensor()]).numpy())) == CAPTIONS


def draw_mask(target):
    mask = Image.new("L", tuple(target["size"][::-1]))
    for value, (x0, y0, x1, y1) in zip(CLASSES[1:].tolist(), target["boxes"], strict=False):
        ImageDraw.Draw(mask).rectangle((x0, y0, x1 - 1, y1 - 1), value)
    return mask


def test_a_function_before_a_mask_gets_parsed_json(path):
    joint = Joint(A.Crop(0, 0, 56, 48))

    _, masks = load(
        path, image=[joint.image], drawn=PipelineSpec("target", None, [draw_mask, joint.mask])
    )

    assert_same(masks, np.stack([scene.mask[:48, :56] for scene in SCENES]))


def test_the_baseline_of_bench_reads_the_same_records(path):
    joint = Joint(lambda image, target: (image, target))
    pipelines = {"image": [joint.image, AS_LIST], "target": [joint.target], "index": [Decode()]}
    pipelines |= dict.fromkeys(["caption", "angle", "mask", "grey", "large", "npy", "npz", "cut"])

    image, target, index = Baseline(path, pipelines, np.arange(12))[2]

    assert_same(image, SCENES[2].image)
    assert (target, index) == (TARGETS[2], 2)
