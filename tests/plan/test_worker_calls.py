"""Programs and choices between calls join their chain, which changes no result."""

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from albumentations.pytorch import ToTensorV2
from PIL import ImageOps
from support.loading import assert_same, first_batch, load_only
from torchvision.transforms import v2

from ffcv_bridge import Decode, Joint, TransformError, wrap
from ffcv_bridge.cli.diagnostics.planning import format_passes
from ffcv_bridge.loading.plan import fuse, placing
from ffcv_bridge.loading.workers.pool import Workers

pytestmark = pytest.mark.slow


class Brighten(A.ImageOnlyTransform):
    def apply(self, image, **_):
        return image + np.uint8(self.py_random.randrange(9))


def maybe(probability):
    return A.OneOf([Brighten()], p=probability)


def roll(values, **_):
    return np.roll(values, 3, 1)


def roll_tensor(values):
    return values.roll(int(torch.randint(9, ())), -1)


ROLL, FLIP = A.Lambda(image=roll, mask=roll), A.HorizontalFlip()
JOINT = {
    "albumentations": lambda: [
        *(A.RandomCrop(48, 48), A.RandomGridShuffle(), FLIP, maybe(0.1), A.Transpose()),
        *(A.OneOf([Brighten(), A.ToGray()], p=0.9), A.RandomCrop(40, 44), ROLL),
        *(A.Normalize(), A.PixelDropout(p=1), ToTensorV2()),
    ],
    "v2": lambda: [
        *(
            v2.RandomCrop(48),
            v2.Lambda(lambda image: image),
            v2.ToImage(),
            v2.RandomHorizontalFlip(),
        ),
        *(v2.RandomCrop(40), v2.Lambda(roll_tensor), v2.ToDtype(torch.float32, scale=True)),
    ],
}
ALONE = {
    "arrays": lambda: [A.RandomCrop(48, 48), ROLL, FLIP, maybe(0.2), FLIP, maybe(0.8)],
    "choices": lambda: [
        *(T.RandomApply([ImageOps.flip], 0.9), T.RandomCrop(40)),
        T.RandomChoice([ImageOps.mirror, T.RandomInvert(), wrap(roll, input="numpy")]),
        *(T.ToTensor(), T.RandomApply([roll_tensor], 0.9), T.Normalize(0.5, 0.2)),
    ],
}


def make_pipelines(name):
    if name in ALONE:
        return {"image": ALONE[name]()}
    joint = Joint((v2.Compose if name == "v2" else A.Compose)(JOINT[name]()))
    return {"image": [joint.image], "mask": [Decode(), joint.mask]}


@pytest.mark.parametrize("name", [*JOINT, *ALONE])
def test_a_sample_makes_one_worker_call(data, monkeypatch, name):
    loader, sent = load_only(data.scenes, make_pipelines(name), num_workers=1), []
    apply = Workers.apply
    monkeypatch.setattr(
        placing, "differs_in_workers", lambda *_: False
    )  # It makes worker calls too.

    def record(workers, chain, item, *stopped):
        sent.extend(item.keys)
        return apply(workers, chain, item, *stopped)

    monkeypatch.setattr(Workers, "apply", record)

    (batch,) = loader

    assert len(sent) == len(batch[0])


def test_one_worker_call_gives_the_results_of_many(data, monkeypatch):
    """A worker call is seeded once, so only kernels and choices draw here."""
    steps = [T.RandomApply([ImageOps.flip], 0.9), T.RandomCrop(40)]
    steps += [T.RandomChoice([ImageOps.mirror, T.RandomInvert(), wrap(roll, input="numpy")])]
    steps += [T.ToTensor(), T.RandomApply([torch.fliplr], 0.9), T.Normalize(0.5, 0.2)]

    ((joined,),) = load_only(data.scenes, {"image": steps})
    monkeypatch.setattr(fuse, "join_worker_calls", lambda graph: graph)
    ((apart,),) = load_only(data.scenes, {"image": steps})

    assert_same(joined, apart)


@pytest.mark.parametrize(("probability", "chains"), [(0.3, 2), (0.9, 1)])
def test_rare_calls_get_only_the_samples_that_pick_them(data, probability, chains):
    steps = [maybe(probability), FLIP, maybe(probability)]

    assert format_passes(data.small.path, {"image": steps})["fuse"].count("CallChain") == chains


def test_a_program_between_calls_names_its_step_and_sample(data):
    steps = [ROLL, T.RandomCrop(21), ROLL]

    with pytest.raises(TransformError, match=r"\(RandomCrop\): sample \d+ is smaller than the"):
        first_batch(data.mixed, steps)


def test_a_call_that_cannot_be_sent_splits_the_chain_of_a_joint(data):
    unsendable = (item for item in ())

    def stuck(image, **_):
        return unsendable and roll(image)

    def load(middle):
        joint = Joint(A.Compose([A.RandomCrop(48, 48), ROLL, FLIP, middle, FLIP, ROLL]))
        pipelines = {"image": [joint.image], "mask": [Decode(), joint.mask]}
        return next(iter(load_only(data.scenes, pipelines, num_workers=1)))

    for actual, expected in zip(load(A.Lambda(stuck, roll)), load(ROLL), strict=True):
        assert_same(actual, expected)
