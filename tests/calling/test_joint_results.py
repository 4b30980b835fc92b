"""What a `Joint`'s transform returns reaches the batch intact, aligned with the other fields."""

import albumentations as A
import numpy as np
import pytest
import torch
from support.loading import load_only

from ffcv_bridge import Decode, Joint, write


def crop_pose(tmp_path, **targets):
    """Return the keypoints and their labels that remain in the top left corner of one sample."""
    write([{"image": np.zeros((40, 40, 3), np.uint8), **targets}], path := tmp_path / "pose.beton")
    poses = A.KeypointParams("xy", label_fields=["visibility"], remove_invisible=False)
    joint = Joint(A.Compose([A.Crop(0, 0, 20, 20)], A.BboxParams("pascal_voc"), poses))
    pipelines = {
        "image": [joint.image],
        "boxes": [Decode(), joint.boxes],
        "keypoints": [Decode(), joint.keypoints],
        "visibility": [Decode(), joint.labels],
    }
    _, _, (keypoints,), (visibility,) = next(iter(load_only(path, pipelines, 1)))
    return keypoints.tolist(), visibility.tolist()


@pytest.mark.parametrize("box", [[30, 30, 38, 38], [0, 0, 0, 0]], ids=["cropped away", "padding"])
def test_labels_of_grouped_keypoints_are_dropped_with_their_box(tmp_path, box):
    groups = [[[31, 31], [32, 32], [33, 33]], [[3, 3], [4, 4], [5, 5]]]
    labels = [[0, 0, 0], [1, 2, 1]]

    kept = crop_pose(tmp_path, boxes=[box, [2, 2, 10, 10]], keypoints=groups, visibility=labels)

    assert kept == (groups[1:], labels[1:])


def test_labels_of_keypoints_outlast_the_padding_of_equally_many_boxes(tmp_path):
    boxes = [[2, 2, 10, 10], [0, 0, 0, 0]]
    keypoints = [[3, 3], [4, 4]]

    kept = crop_pose(tmp_path, boxes=boxes, keypoints=keypoints, visibility=[1, 2])

    assert kept == (keypoints, [1, 2])


def test_a_mixer_that_overshoots_uint8_saturates(data):
    def stretch(images, labels):
        return images * 3 - 256, labels

    joint = Joint(stretch)
    loader = load_only(data.small.path, {"image": [joint.image], "label": [joint.labels]}, 4)

    images, _ = next(iter(loader))

    expected = (np.stack(data.small.images[:4]).astype(int) * 3 - 256).clip(0, 255)
    assert torch.as_tensor(images).tolist() == expected.tolist()
