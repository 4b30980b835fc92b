"""Any sequence of native, foreign and custom steps equals those steps applied one by one."""

import albumentations as A
import kornia.augmentation as K
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from ffcv.pipeline import PipelineSpec
from PIL import ImageOps
from support.loading import assert_same, label_steps, to_nchw
from support.operations import Add
from torchvision.transforms import v2

from ffcv_bridge import Loader, wrap

pytestmark = pytest.mark.slow


def crop(batch):
    top, left = (round((side - 20) / 2) for side in batch.shape[1:3])
    return batch[:, top : top + 20, left : left + 20]


def poison(batch):
    batch = batch.copy()
    batch[2] = 9
    return batch


# Each step, with its effect on an HWC batch. Most pairs do not commute.
STEPS = [
    (lambda: F.RandomHorizontalFlip(1.0), lambda batch: batch[:, :, ::-1]),
    (lambda: F.Poison(np.full((1, 1, 3), 9), np.ones((1, 1)), [2]), poison),
    (lambda: T.RandomVerticalFlip(1), lambda batch: batch[:, ::-1]),
    (lambda: T.RandomInvert(1), lambda batch: 255 - batch),
    (lambda: v2.CenterCrop(20), crop),
    (lambda: v2.RandomPosterize(5, p=1), lambda batch: batch & 0xF8),
    (lambda: A.Transpose(p=1), lambda batch: batch.swapaxes(1, 2)),
    (lambda: K.RandomHorizontalFlip(p=1), lambda batch: batch[:, :, ::-1]),
    (lambda: ImageOps.flip, lambda batch: batch[:, ::-1]),
    (
        lambda: wrap(lambda image: image[..., [1, 2, 0]], input="numpy"),
        lambda image: image[..., [1, 2, 0]],
    ),
    (
        lambda: wrap(lambda pixels: pixels.roll(3, 1), input="tensor"),
        lambda pixels: np.roll(pixels, 3, 1),
    ),
    (lambda: Add(7, jit_mode=False), lambda batch: batch + np.uint8(7)),
]
COMPILED_CUSTOM = (lambda: Add(50, jit_mode=True), lambda batch: batch + np.uint8(50))


@pytest.mark.parametrize("seed", range(20))
def test_a_random_pipeline_equals_its_steps_one_by_one(data, seed):
    random = np.random.default_rng(seed)
    pipelines, expected = {"image": None, "label": label_steps()}, []
    starts = [("image", np.stack(data.small.images[:10]))]
    for field in range(3):
        source, batch = starts[random.integers(len(starts))]
        chosen = [STEPS[i] for i in random.integers(len(STEPS), size=random.integers(1, 7))]
        if field == seed % 3:  # One is enough, as each costs a compilation.
            chosen.insert(random.integers(len(chosen) + 1), COMPILED_CUSTOM)
        steps = []
        for make, apply in chosen:
            steps.append(make())
            batch = apply(batch)
            if steps[-1] is not ImageOps.flip:  # It may appear twice without making a branch.
                starts.append((steps[-1], batch))
        if random.random() < 0.5:
            cut = random.integers(len(steps) + 1)
            starts = [
                start for start in starts if not any(start[0] is step for step in steps[cut:])
            ]
            steps[cut:cut] = [F.ToTensor(), F.ToTorchImage()]
            expected.append(to_nchw(batch))
        else:
            expected.append(batch)
        pipelines[f"field{field}"] = PipelineSpec(source, transforms=steps)
    arguments = {"compile": seed % 4 > 0, "os_cache": seed % 5 > 0, "drop_last": False}

    batches = list(Loader(data.small.path, 4, indices=range(10), pipelines=pipelines, **arguments))

    labels, *fields = zip(*batches, strict=True)
    assert_same(torch.cat(labels), torch.arange(10))
    for parts, whole in zip(fields, expected, strict=True):
        assert_same(torch.cat(parts) if torch.is_tensor(whole) else np.concatenate(parts), whole)
