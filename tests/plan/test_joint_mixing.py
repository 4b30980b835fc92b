"""`Joint` with transforms that mix the samples of a batch."""

import threading

import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from ffcv.fields.decoders import SimpleRGBImageDecoder
from support.loading import assert_same, label_steps, list_runs, load_only, to_nchw
from support.releases import MIXED_VECTORS, needs
from timm.data import Mixup, mixup
from torchvision.transforms import v2

from ffcv_bridge import Joint, PipelineError, TransformError, wrap
from ffcv_bridge.loading.runtime.tasks import mixing
from ffcv_bridge.loading.runtime.tasks.python import CallOnBatch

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

    loader = load(data, MIXERS[mixer], [T.ToTensor()], labels, (), batch_size)

    assert list_runs(loader)[-1] == list_runs(loader, "label")[-1] == "compiled"
    for images, weights in loader:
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


CUT, BLEND = v2.CutMix(**CLASSES), v2.MixUp(alpha=0.4, **CLASSES)
TWICE = "v2 in turn", "v2 nested"  # The second mixer gets the first one's label vectors.
SETTINGS = {
    **{
        f"timm {mode} {name}": Mixup(0.8, 1, mode=mode, **settings, **CLASSES)
        for mode in ("batch", "pair", "elem")
        for name, settings in {
            "sometimes": {"prob": 0.7, "switch_prob": 0.6, "label_smoothing": 0.2},
            "minmax": {"cutmix_minmax": (0.2, 0.8)},
            "uncorrected": {"correct_lam": False},
        }.items()
    },
    "v2 weighted": v2.RandomChoice([CUT, BLEND], [2, 1]),
    "v2 sometimes": v2.RandomApply(torch.nn.ModuleList([v2.RandomChoice([CUT, BLEND])]), 0.6),
    "v2 in turn": v2.Compose([CUT, BLEND]),
    "v2 nested": v2.RandomChoice([v2.Compose([BLEND, CUT]), v2.RandomOrder([CUT, BLEND])]),
    "v2 or nothing": v2.RandomChoice([CUT, v2.Identity()]),
}


def assert_as_in_the_library(data, mixer, before, labels=(), batch_size=9, **arguments):
    """Compare with the same loader, in which only the mixer is left to its library."""
    ours, theirs = (
        load(data, step, before, labels, (), batch_size, **arguments)
        for step in (mixer, wrap(mixer, compile=False))
    )

    assert (list_runs(ours)[-1], list_runs(theirs)[-1]) == ("compiled", "python"), ours.explain()
    for actual, expected in zip(ours, theirs, strict=True):
        assert_same(actual[0], expected[0])
        assert_same(actual[1], expected[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "mixer", [pytest.param(name, marks=[MIXED_VECTORS] * (name in TWICE)) for name in SETTINGS]
)
def test_compiling_changes_neither_pixels_nor_labels(data, mixer):
    """Batches have 9 samples, and the last has one."""
    assert_as_in_the_library(data, SETTINGS[mixer], [T.CenterCrop((21, 30)), T.ToTensor()])


@pytest.mark.slow
@pytest.mark.parametrize("mixer", ["timm elem sometimes", "v2 weighted"])
@pytest.mark.parametrize(
    "before",
    [
        [T.PILToTensor()],
        [SimpleRGBImageDecoder()],
        [T.Grayscale(), T.CenterCrop(1), T.ToTensor()],
        [T.Resize((190, 210)), T.ToTensor()],
        [T.ToTensor(), T.ConvertImageDtype(torch.float16)],
        [T.ToTensor(), T.ConvertImageDtype(torch.bfloat16)],
        [SimpleRGBImageDecoder(), F.ToTensor(), F.ToTorchImage(), F.Convert(torch.float32)],
    ],
    ids=["uint8", "array", "one-value", "many-strips", "float16", "bfloat16", "channels-last"],
)
def test_every_format_is_mixed_as_in_the_library(data, mixer, before):
    arguments = {"batch_size": 6, "indices": range(35), "num_workers": 3}
    assert_as_in_the_library(data, SETTINGS[mixer], before, **arguments)


@pytest.mark.slow
@MIXED_VECTORS
def test_label_vectors_are_mixed_as_in_the_library(data):
    vectors = wrap(lambda labels: torch.eye(100)[labels], per_sample=False)
    assert_as_in_the_library(data, BLEND, [T.ToTensor()], [*label_steps(), vectors])


def test_pixels_are_mixed_on_the_pool(data, monkeypatch):
    threads, mix_images = set(), mixing.mix_images

    def spy(*arguments):
        threads.add(threading.current_thread().name)
        mix_images(*arguments)

    monkeypatch.setattr(mixing, "mix_images", spy)

    list(load(data, BLEND, [T.ToTensor()]))

    assert threads == {"ffcv-bridge"}


def test_mixing_the_labels_wakes_none_of_torchs_threads(data, monkeypatch):
    counts, run, before = set(), CallOnBatch.run, torch.get_num_threads()
    loader = load(data, BLEND, [T.ToTensor()])

    def spy(*arguments):
        if threading.current_thread() is not threading.main_thread():
            counts.add(torch.get_num_threads())
        return run(*arguments)

    monkeypatch.setattr(CallOnBatch, "run", spy)
    torch.set_num_threads(3)
    try:
        list(loader)
        after = torch.get_num_threads()
    finally:
        torch.set_num_threads(before)

    assert (counts, after) == ({1}, 3)


def test_a_batch_that_the_user_keeps_is_not_mixed_in_place(data):
    kept = []

    def keep(batch):
        kept.append((batch, batch.clone()))
        return batch

    loader = load(data, BLEND, [T.ToTensor(), wrap(keep, per_sample=False)])

    assert len(list(loader)) == 10
    assert list_runs(loader)[-1] == "compiled"
    assert kept
    assert all(batch.equal(copy) for batch, copy in kept)


def test_a_batch_that_does_not_suit_the_kernel_goes_to_the_library(data):
    def widen_the_last(batch):
        return batch.double() if len(batch) == 1 else batch

    assert_as_in_the_library(data, BLEND, [T.ToTensor(), wrap(widen_the_last, per_sample=False)])


class Gentle(Mixup):
    pass


@pytest.mark.parametrize(
    ("mixer", "reason"),
    [
        (Gentle(**CLASSES), "it is subclassed"),
        (v2.MixUp(labels_getter=lambda batch: batch[1], **CLASSES), "it has a labels_getter"),
        (v2.RandomChoice([CUT, v2.RandomErasing()]), "it contains RandomErasing"),
    ],
)
def test_a_mixer_that_is_not_understood_stays_in_its_library(data, mixer, reason):
    loader = load(data, mixer, [T.ToTensor()])

    step = loader.explain().steps[2]

    assert step.runs == "python"
    assert reason in step.reason
    assert len(next(iter(loader))[0]) == 10


def test_a_release_that_mixes_otherwise_stays_in_its_library(data, monkeypatch):
    """In this release, the rare CutMix pairs neighbours, and so the labels no longer match."""
    mix_batch = Mixup._mix_batch

    def mix_neighbours(self, images):
        weight = mix_batch(self, images)
        if self.switch_prob > 0.5:
            images.copy_(images.roll(1, 0))
        return weight

    mix_neighbours.__module__ = mixup.__name__
    monkeypatch.setattr(Mixup, "_mix_batch", mix_neighbours)

    step = load(data, Mixup(1, 1, switch_prob=0.01, **CLASSES), [T.ToTensor()]).explain().steps[2]

    assert step.runs == "python"
    assert "the installed Mixup differs from our kernel: its pixels" in step.reason


def test_a_class_that_is_out_of_range_gets_a_clear_error(data):
    loader = load(data, Mixup(num_classes=50), [T.ToTensor()])

    with pytest.raises(TransformError, match=r"\(Mixup\) failed on the batch of samples 50, 51"):
        list(loader)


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
    epoch = iter(loader)

    mixer.mixup_enabled = False

    assert all(weights.max() < 1 for _, weights in epoch)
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
