"""`Joint` with transforms that mix the samples of a batch."""

import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from ffcv.fields.decoders import SimpleRGBImageDecoder
from support.loading import assert_same, label_steps, load_only, to_nchw
from support.releases import needs
from timm.data import Mixup
from torchvision.transforms import v2

from ffcv_bridge import Joint, PipelineError

CLASSES = {"num_classes": 100}
MIXERS = {
    **{
        f"timm {mode}": Mixup(1, mode=mode, label_smoothing=0, **CLASSES)
        for mode in ("batch", "elem")
    },
    "timm both": Mixup(1, 1, mode="pair", label_smoothing=0, **CLASSES),
    "v2": v2.MixUp(**CLASSES),
    "v2 both": v2.RandomChoice([v2.CutMix(**CLASSES), v2.MixUp(**CLASSES)]),
}


def load(data, mixer, before, labels=(), after=(), batch_size=10, **arguments):
    mix = Joint(mixer)
    pipelines = {"image": [*before, mix.image, *after], "label": [*labels, mix.labels]}
    return load_only(data.small.path, pipelines, batch_size, **arguments)


def find_shares(image, one, other):
    """The fraction of `one` in `image`, whether the two were blended (MixUp) or cut (CutMix)."""
    is_telling = (one - other).abs().amax(0) > 0.02
    shares = ((image - other) * (one - other)).sum(0) / (one - other).square().sum(0)
    return shares[is_telling].mean().item()


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [10, 7])
@pytest.mark.parametrize("has_column", [True, False])
@pytest.mark.parametrize("mixer", MIXERS)
def test_label_weights_match_the_pixels(data, mixer, has_column, batch_size):
    labels = [] if has_column else label_steps()
    originals, mixed = to_nchw(data.small.images) / 255, 0

    for images, weights in load(data, MIXERS[mixer], [T.ToTensor()], labels, (), batch_size):
        assert weights.shape == (len(images), 100)
        for image, row in zip(images, weights, strict=True):
            assert row.sum() == pytest.approx(1)
            first, last = row.nonzero().flatten()[[0, -1]].tolist()
            if first == last:
                assert image.allclose(originals[first], atol=1e-6)
            else:
                share = find_shares(image, originals[first], originals[last])
                assert share == pytest.approx(row[first].item(), abs=0.06)
                mixed += 1
    assert mixed > 70


def test_uint8_images_are_mixed_and_stay_a_uint8_array(data):
    loader = load(data, MIXERS["timm batch"], [SimpleRGBImageDecoder()], after=[F.Cutout(0)])

    images, weights = next(iter(loader))

    expected = np.tensordot(weights.numpy(), np.stack(data.small.images), 1)
    assert (images.dtype, images.shape) == (np.uint8, expected.shape)
    assert np.abs(images - expected).max() < 0.501


def test_steps_beside_a_mixer_in_a_composition_draw_for_each_sample(data):
    steps = [v2.RandomHorizontalFlip(), v2.ToImage(), v2.CutMix(**CLASSES)]
    mix = Joint(v2.Compose(steps))

    ((images, weights),) = load_only(
        data.copies.path, {"image": [mix.image], "label": [mix.labels]}, 64
    )

    assert len(images.unique(dim=0)) == 4  # Flipped or not, inside and outside the cut.
    assert weights.shape == (64, 100)


def test_the_users_own_mixer_gets_both_batches(data):
    loader = load(data, lambda images, labels: (images.flip(0), labels.flip(0)), [T.PILToTensor()])

    images, labels = next(iter(loader))

    assert labels.tolist() == list(range(9, -1, -1))
    assert_same(images, to_nchw(data.small.images[9::-1]))


@pytest.mark.parametrize("mixer", ["timm both", "v2 both"])
def test_mixing_is_repeatable_and_leaves_the_programs_generators_alone(data, mixer):
    states = torch.get_rng_state(), np.random.get_state()[1:3]

    first, second = (list(load(data, MIXERS[mixer], [T.ToTensor()], num_workers=n)) for n in (1, 2))

    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert len({batch[1].max().item() for batch in first}) > 5
    assert states[0].equal(torch.get_rng_state())
    np.testing.assert_equal(np.random.get_state()[1:3], states[1])


def test_a_mixer_can_be_turned_off_between_epochs(data):
    mixer = Mixup(1, label_smoothing=0, **CLASSES)
    loader = load(data, mixer, [T.ToTensor()])
    assert next(iter(loader))[1].max() < 1

    mixer.mixup_enabled = False

    assert next(iter(loader))[1].equal(torch.eye(100)[:10])


@needs("torchvision", "0.19", "an optional num_classes")
def test_a_mixer_without_num_classes_gets_a_clear_error(data):
    with pytest.raises(PipelineError, match="num_classes must be passed"):
        load(data, v2.MixUp(), [T.ToTensor()])


def test_misuse_gets_a_clear_error(data):
    with pytest.raises(PipelineError, match=r"mixes labels too\. Make mix = Joint"):
        load_only(data.small.path, {"image": [T.ToTensor(), MIXERS["v2 both"]]})
    with pytest.raises(PipelineError, match=r"\.labels in another"):
        load_only(data.small.path, {"image": [Joint(MIXERS["timm batch"]).image]})
    with pytest.raises(PipelineError, match="one integer class for each image"):
        load(data, MIXERS["timm batch"], [T.ToTensor()], [lambda label: np.eye(100)[label[0]]])
