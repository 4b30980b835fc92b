"""`Joint` on boxes, their labels and keypoints."""

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from ffcv import transforms as F
from ffcv.fields.decoders import BytesDecoder
from ffcv.pipeline import PipelineSpec
from support.loading import assert_same, list_runs, load_only
from support.releases import KEYPOINTS_IN_V2, LAZY_TENSORS
from support.scenes import BIG_LABEL, CLASSES, SCENES
from torch.nn.utils.rnn import pad_sequence
from torchvision.transforms import v2

from ffcv_bridge import Decode, Joint, PipelineError, wrap

BOXES = {"bbox_params": A.BboxParams("pascal_voc", label_fields=["labels"], min_area=16)}
KEYPOINTS = {"keypoint_params": A.KeypointParams("xy")}
FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
RANDOM = {
    "albumentations": lambda: A.Compose(
        [A.RandomCrop(48, 48), A.HorizontalFlip(), A.ToFloat(), ToTensorV2()], **BOXES
    ),
    "no label_fields": lambda: A.Compose(
        [A.RandomCrop(48, 48), A.ToFloat(), ToTensorV2()], A.BboxParams("pascal_voc", min_area=16)
    ),
    "v2": lambda: v2.Compose(
        [v2.RandomCrop(48), v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes(), *FLOATS]
    ),
}
FIXED = {
    "albumentations": lambda **more: A.Compose(
        [A.Crop(0, 0, 56, 56), A.HorizontalFlip(p=1)], **BOXES, **more
    ),
    "v2": lambda **_: v2.Compose(
        [v2.Pad([28, 0, 0, 0]), crop_to_56, v2.RandomHorizontalFlip(1), v2.SanitizeBoundingBoxes()]
    ),
}


def crop_to_56(image, target):
    def crop(value):
        return v2.functional.crop(value, 0, 28, 56, 56)

    return crop(image), {
        key: value if key == "labels" else crop(value) for key, value in target.items()
    }


def load(data, transform, prefix="", after=(), **arguments):
    joint = Joint(transform)
    pipelines = {"image": [joint.image], f"{prefix}labels": [joint.labels]}
    return load_only(
        data.scenes, pipelines | {f"{prefix}boxes": [joint.boxes, *after]}, **arguments
    )


@pytest.mark.slow
@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("prefix", ["", "padded_"])
@pytest.mark.parametrize("library", RANDOM)
def test_boxes_follow_the_pixels_and_take_their_labels_along(data, library, prefix, compile):
    loader, counts = load(data, RANDOM[library](), prefix, compile=compile), set()

    for images, boxes, labels in (next(iter(loader)) for _ in range(4)):
        assert (type(boxes), type(labels), images.shape) == (list, list, (12, 3, 48, 48))
        for scene, image, own, named in zip(SCENES, images, boxes, labels, strict=True):
            assert (type(own), own.dtype, own.shape) == (
                torch.Tensor,
                torch.float32,
                (len(named), 4),
            )
            assert named.dtype == torch.int64
            counts.add((len(scene.boxes), len(own)))
            for box, label in zip(own.round().int().tolist(), named.tolist(), strict=True):
                rows, columns = np.nonzero(
                    np.rint(image[0].numpy() * 255) == CLASSES[label - BIG_LABEL + 1]
                )
                assert box == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]

    assert {(0, 0), (1, 0), (1, 1), (3, 2)} <= counts
    assert (list_runs(loader)[-1] == "compiled") == compile


@pytest.mark.parametrize(
    "transform",
    [
        v2.Compose([v2.RandomCrop(48), v2.ColorJitter(0.4), *FLOATS, v2.Normalize([0.5], [0.2])]),
        A.Compose([A.RandomCrop(48, 48), A.Normalize(), ToTensorV2()], **BOXES),
        A.Compose([A.CLAHE(p=1), A.RandomCrop(48, 48), A.ColorJitter(), A.Normalize()], **BOXES),
        A.Compose([A.RandomCrop(48, 48), A.OneOf([A.ToGray(), A.ColorJitter()])], **BOXES),
    ],
)
@LAZY_TENSORS
def test_each_step_is_compiled_beside_boxes(data, transform):
    whole, *inner = list_runs(load(data, transform))[1:]

    assert (whole, set(inner)) == ("python", {"compiled"})
    assert len(inner) >= len(transform.transforms)


@LAZY_TENSORS
def test_conversions_before_steps_that_only_tidy_up_boxes_are_compiled(data):
    crop, sanitize = v2.RandomCrop(48), v2.SanitizeBoundingBoxes()
    transform = v2.Compose([crop, *FLOATS, sanitize, v2.ToPureTensor()])
    loader = load(data, transform)

    ((images, boxes, _),) = loader

    ((expected, expected_boxes, _),) = load(data, transform, compile=False)
    assert list_runs(loader) == ["compiled", "python", *["compiled"] * 3]
    assert_same(images, expected)
    assert [rows.tolist() for rows in boxes] == [rows.tolist() for rows in expected_boxes]


@pytest.mark.parametrize("library", ["albumentations", pytest.param("v2", marks=KEYPOINTS_IN_V2)])
def test_masks_boxes_and_keypoints_go_together(data, library):
    joint = Joint(FIXED[library](keypoint_params=A.KeypointParams("xy", remove_invisible=False)))
    pipelines = {name: [getattr(joint, name)] for name in ("image", "boxes", "labels", "keypoints")}

    ((images, masks, boxes, labels, keypoints),) = load_only(
        data.scenes, pipelines | {"mask": [Decode(), joint.mask]}
    )

    assert_same(np.asarray(masks), np.stack([scene.mask[:56, 55::-1] for scene in SCENES]))
    assert_same(images[..., 0], np.asarray(masks))
    torch.testing.assert_close(boxes[2], torch.tensor([[32.0, 6, 52, 30], [2, 32, 26, 56]]))
    assert labels[2].tolist() == [BIG_LABEL, BIG_LABEL + 1]
    assert keypoints[2][:2].tolist() == [[41, 18, 2], [13, 44, 2]]
    assert keypoints[0].shape == (0, 3)


def test_labels_follow_keypoints_where_there_are_no_boxes(data):
    joint = Joint(A.Compose([A.Crop(26, 0, 82, 56)], **KEYPOINTS))
    pipelines = {name: [getattr(joint, name)] for name in ("image", "labels", "keypoints")}

    ((_, labels, keypoints),) = load_only(data.scenes, pipelines)

    assert labels[2].tolist() == [BIG_LABEL + 1, BIG_LABEL + 2]
    assert keypoints[2].tolist() == [[16, 44, 2], [43, 15, 2]]


def test_a_box_format_that_v2_changes_midway_is_kept(data):
    steps = [v2.ConvertBoundingBoxFormat("CXCYWH"), v2.ToImage(), v2.Resize((37, 41))]

    ((_, boxes, _),) = load(data, v2.Compose(steps))

    assert boxes[2][0].tolist() == [7, 9, 10, 12]


def test_one_json_field_can_feed_several_members(data):
    joint = Joint(FIXED["albumentations"]())
    pipelines = {
        "image": [joint.image],
        "labels": PipelineSpec(
            "target", None, [lambda target: list(map(len, target["names"])), joint.labels]
        ),
        "boxes": PipelineSpec("target", None, [lambda target: target["boxes"], joint.boxes]),
    }

    ((_, boxes, labels),) = load_only(data.scenes, pipelines)

    assert [rows.tolist() for rows in labels[:3]] == [[], [3], [3, 3]]
    assert [len(rows) for rows in boxes[:3]] == [0, 1, 2]


@pytest.mark.parametrize("indices", [range(12), [1, 4, 7, 10], [0, 3, 6, 9]])
def test_boxes_stay_a_list_through_later_steps(data, indices):
    after = [lambda boxes: boxes / 56, F.ToTensor(), F.Convert(torch.float64), F.ToDevice("meta")]

    ((_, boxes, _),) = load(data, FIXED["albumentations"](), after=after, indices=indices)

    assert type(boxes) is list
    assert [rows.shape for rows in boxes] == [(index % 3, 4) for index in indices]
    assert {(rows.dtype, rows.device.type) for rows in boxes} == {(torch.float64, "meta")}


def test_a_function_on_the_whole_list_can_pad_it(data):
    pad = wrap(lambda boxes: pad_sequence(boxes, batch_first=True), per_sample=False)

    ((_, boxes, _),) = load(data, FIXED["albumentations"](), after=[pad, F.Convert(torch.half)])

    assert (boxes.shape, boxes.dtype) == ((12, 2, 4), torch.half)


def test_filter_takes_a_field_of_a_joint(data):
    joint = Joint(FIXED["albumentations"]())
    pipelines = {"image": [joint.image], "boxes": [BytesDecoder(), joint.boxes]}
    loader = load_only(data.scenes, pipelines)

    filtered = loader.filter("boxes", lambda content: bytes(content[:2]) != b"[]")

    assert filtered.indices.tolist() == [index for index in range(12) if index % 3]


@pytest.mark.parametrize(
    ("transform", "boxes", "after", "message"),
    [
        (A.HorizontalFlip(), "boxes", [], "bbox_params=A.BboxParams"),
        (v2.RandomHorizontalFlip(), "target", [], r"Put a function before \.boxes"),
        (v2.RandomHorizontalFlip(), "boxes", [F.Squeeze()], "gets a list with one for each sample"),
    ],
)
def test_misuse_gets_a_clear_error(data, transform, boxes, after, message):
    joint = Joint(transform)

    with pytest.raises(PipelineError, match=message):
        load_only(data.scenes, {"image": [joint.image], boxes: [joint.boxes, *after]})


@pytest.mark.parametrize("library", FIXED)
def test_a_wrong_number_of_labels_is_refused(data, library):
    joint = Joint(FIXED[library]())
    pipelines = {"image": [joint.image], "boxes": [joint.boxes], "index": [joint.labels]}

    with pytest.raises(PipelineError, match="'index' has 1 labels for 3 boxes"):
        load_only(data.scenes, pipelines, indices=[2, 5])


@pytest.mark.parametrize(
    "transform",
    [
        A.Compose(
            [A.Crop(28, 0, 82, 60)],
            keypoint_params=A.KeypointParams("xy", remove_invisible=False),
            **BOXES,
        ),
        pytest.param(
            v2.Compose([v2.CenterCrop((60, 32)), v2.SanitizeBoundingBoxes()]), marks=KEYPOINTS_IN_V2
        ),
    ],
)
def test_a_box_takes_its_group_of_keypoints_and_all_labels_along(data, transform):
    joint, groups = Joint(transform), np.arange(3.0).repeat(6).reshape(3, 2, 3)
    pipelines = {"image": [joint.image], "padded_boxes": [joint.boxes], "labels": [joint.labels]}
    pipelines |= {"keypoints": [lambda _: groups, joint.keypoints], "padded_labels": [joint.labels]}

    batches = list(load_only(data.scenes, pipelines, 1, indices=[0, 1, 2]))

    for _, labels, keypoints, boxes, more in batches:
        rows = (labels[0] - BIG_LABEL).tolist()
        assert keypoints[0][:, 0, 2].tolist() == (more[0] - BIG_LABEL).tolist() == rows
        assert len(boxes[0]) == len(rows)
    assert rows[0] == 1
