"""kornia's `AugmentationSequential` in a `Joint`."""

import kornia.augmentation as K
import numpy as np
import pytest
import torch
from support.loading import assert_same, load_only
from support.scenes import CLASSES, SCENES

from ffcv_bridge import Decode, Joint, PipelineError

pytestmark = pytest.mark.slow

MIRROR = K.RandomHorizontalFlip(p=1)


def load(data, transform, fields=("mask",), before=(), **arguments):
    joint = Joint(transform)
    pipelines = {"image": [*before, joint.image]}
    for name in fields:
        role = "image" if name == "twin" else name.rpartition("_")[2]
        pipelines[name] = [Decode()] * (role == "mask") + [getattr(joint, role)]
    return load_only(data.scenes, pipelines, **{"num_workers": 1, **arguments})


def test_each_sample_has_one_draw_for_all_its_fields(data):
    steps = K.RandomCrop((56, 56)), K.RandomHorizontalFlip(), K.RandomVerticalFlip()
    transform = K.AugmentationSequential(*steps, data_keys=["input", "bbox_xyxy"])
    fields = "mask", "boxes", "labels", "keypoints", "deep_mask", "twin"

    (batch,) = load(data, transform, fields, indices=[2] * 12)

    images, masks, boxes, labels, keypoints, deep_masks, twins = batch
    assert len({image.tobytes() for image in images}) > 8
    assert_same(images[..., 0], masks.numpy())
    assert_same(deep_masks.numpy(), masks.numpy().astype(np.uint16) * 257)
    assert_same(twins, images)
    assert [rows.tolist() for rows in labels] == [SCENES[2].labels] * 12
    for mask, own_boxes, points in zip(masks, boxes, keypoints, strict=True):
        torch.testing.assert_close((own_boxes[:, :2] + own_boxes[:, 2:]) / 2, points[:, :2])
        assert points[:, 2].tolist() == [2, 2, 2]
        places = enumerate(points[:, :2].int().tolist())
        inside = [(n, x, y) for n, (x, y) in places if 0 <= x < 56 and 0 <= y < 56]
        assert {int(mask[y, x]) == CLASSES[n + 1] for n, x, y in inside} == {True}

    smaller = load(data, transform, fields, indices=[2] * 12, batch_size=5, num_workers=2)
    assert_same(np.concatenate([batch[0] for batch in smaller]), images)


@pytest.mark.parametrize(
    ("key", "expected"), [("bbox_xyxy", [66, 6, 86, 30]), ("bbox_xywh", [63, 6, 24, 30])]
)
def test_the_data_keys_give_the_format_of_boxes(data, key, expected):
    transform = K.AugmentationSequential(MIRROR, data_keys=["input", key])

    (_, none), (_, boxes) = load(data, transform, ["boxes"], indices=[0, 1], batch_size=1)

    assert none[0].shape == (0, 4)
    assert boxes[0].tolist() == [expected]  # The stored row is 4, 6, 24, 30, and the width is 91.


@pytest.mark.parametrize("keys", [None, ["input"], ["input", "mask", "keypoints"]])
def test_masks_keep_their_classes_while_images_are_blended_and_normalized(data, keys):
    steps = (
        K.RandomResizedCrop((40, 40), (0.8, 1)),
        K.RandomRotation(30, p=1),
        K.Normalize(0.5, 0.25),
    )

    ((images, masks),) = load(data, K.AugmentationSequential(*steps, data_keys=keys))

    assert (images.dtype, images.shape) == (torch.float32, (12, 3, 40, 40))
    assert (masks.dtype, masks.shape) == (torch.uint8, (12, 40, 40))
    assert set(masks.unique().tolist()) == set(CLASSES)
    assert ((images[:, 0] * 0.25 + 0.5) * 255 - masks).abs().gt(1).float().mean() < 0.2


def test_floats_of_an_earlier_kornia_step_become_uint8_again(data):
    transform = K.AugmentationSequential(K.CenterCrop(56))

    ((images, masks),) = load(data, transform, before=[K.RandomInvert(p=1)])

    assert_same(images[..., 0], 255 - masks.numpy())


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (MIRROR, "Put it in kornia's AugmentationSequential"),
        (K.AugmentationSequential(MIRROR), 'either "bbox_xyxy" or "bbox_xywh"'),
        (K.AugmentationSequential(MIRROR, data_keys=["input", "bbox"]), "format of the boxes"),
    ],
)
def test_what_cannot_move_boxes_is_refused(data, transform, message):
    with pytest.raises(PipelineError, match=message):
        next(iter(load(data, transform, ["boxes"])))


def test_ids_that_float32_would_change_are_refused(data):
    joint = Joint(K.AugmentationSequential(K.CenterCrop(56)))
    mask = [Decode(), lambda mask: np.asarray(mask, np.int64) + (1 << 24), joint.mask]

    with pytest.raises(PipelineError, match="Renumber them"):
        next(iter(load_only(data.scenes, {"image": [joint.image], "mask": mask})))
