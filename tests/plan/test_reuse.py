"""A plan is reused only while planning again would give the same one."""

import albumentations as A
import pytest
import torch
import torchvision.transforms as T
from support.loading import MEAN, STD, make_loader

import ffcv_bridge as fb
from ffcv_bridge.registration import EQUIVALENTS


def start_epoch(loader):
    """Return the first batch's images, and the step that made them."""
    return next(iter(loader))[0], loader.code.outputs[0]


@pytest.mark.parametrize("crop", [T.RandomCrop(16), A.Compose([A.RandomCrop(16, 16)])])
def test_an_unchanged_plan_is_reused_with_new_draws(data, crop):
    with make_loader(data.photos, [crop, T.ToTensor()]) as loader:
        (first, step), (second, same_step) = start_epoch(loader), start_epoch(loader)

    assert step is same_step
    assert not first.equal(second)


def test_any_change_to_a_step_takes_effect(data):
    normalize = T.Normalize(torch.tensor(MEAN), STD)
    steps = T.Compose([crop := T.CenterCrop(16), T.ToTensor(), normalize])
    with make_loader(data.photos, [steps]) as loader:
        first, _ = start_epoch(loader)
        normalize.mean += 1
        assert (start_epoch(loader)[0] < first).all()
        crop.size = 8, 12
        assert start_epoch(loader)[0].shape[2:] == (8, 12)
        del steps.transforms[1:]
        assert start_epoch(loader)[0].dtype in (torch.uint8, "uint8")


def test_a_class_that_depends_on_more_than_its_state_is_read_at_each_epoch(data):
    class Middle:
        side = 16

        def __call__(self, image):
            return T.CenterCrop(Middle.side)(image)

    fb.register(Middle)(lambda _: T.CenterCrop(Middle.side))
    try:
        with make_loader(data.photos, [Middle(), T.ToTensor()]) as loader:
            assert start_epoch(loader)[0].shape[2:] == (16, 16)
            Middle.side = 10
            assert start_epoch(loader)[0].shape[2:] == (10, 10)
    finally:
        del EQUIVALENTS[Middle]
