"""What the catalogue cannot show about AugMix: its weights, and its place among other steps."""

import numpy as np
import pytest
import torchvision.transforms as T
from scipy import stats
from support.loading import assert_same, first_batch, list_runs, make_loader
from support.parity import make_check
from timm.data import auto_augment, create_transform

from ffcv_bridge import Views
from ffcv_bridge.compiler.codegen.builder import ProgramBuilder
from ffcv_bridge.compiler.codegen.executable import Launch, allocate_bytes
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.lowering import PixelFormat
from ffcv_bridge.compiler.kernels.vm.frame import set_sources

pytestmark = pytest.mark.slow


def build(ops, width=3, alpha=1.0):
    blend = d.BlendChains(ops, width, (1, 1), alpha, "once")
    return ProgramBuilder.start(PixelFormat(1)).add((blend,)).finish()


@pytest.mark.parametrize("alpha", [0.002, 0.3, 1.0, 6.0])
def test_weights_follow_a_dirichlet_and_a_beta_distribution(alpha):
    """A black pixel ends up as the total weight of the chains that inverted it."""
    count, random = 20000, np.random.default_rng(0)
    program, black = build(((d.Solarize(),), ()), alpha=alpha), np.zeros((1, 1, 1), np.uint8)
    launch = Launch(program, np.arange(count, dtype=np.uint64))
    set_sources(launch.frames, black.ctypes.data, 1, 1, 1, 1)
    ours = launch.allocate(allocate_bytes)[0].ravel()

    program.program.run(launch.frames)

    chains = random.dirichlet([alpha] * 3, count) * random.integers(0, 2, (count, 3))
    theirs = np.float32(255 * random.beta(alpha, alpha, count) * chains.sum(axis=1)).astype(int)
    assert stats.ks_2samp(np.minimum(ours, 254), np.minimum(theirs, 254)).pvalue > 1e-3


def test_ops_that_would_overrun_the_mixture_are_declined():
    nested = d.BlendChains(((),), 1, (1, 1), 1.0, "once")
    for op in (d.Crop(d.Box(2, 3, 0, 0)), d.Choice.gate(0.5, [nested]), d.Grey(3, "pillow")):
        with pytest.raises(d.Declined):
            build(((op,),))
    with pytest.raises(d.Declined, match="over 64 ops"):
        build(((),), width=65)


def test_views_after_augmix_still_start_from_the_shared_image(data):
    """The views of AugMix's paper: a clean image beside two augmented ones."""
    crop = T.CenterCrop((30, 27))
    steps = [crop, Views([T.AugMix()], [T.AugMix()], [T.RandomHorizontalFlip(1)])]

    first, second, clean = first_batch(data.small, steps)

    assert_same(clean, first_batch(data.small, [crop, T.RandomHorizontalFlip(1)]))
    assert not np.array_equal(first, second)


def test_timms_recipe_is_compiled(data):
    transform = create_transform(24, is_training=True, auto_augment="augmix-m5-w4-d2")

    assert set(list_runs(make_loader(data.small, [transform]))) == {"compiled"}


def test_timms_augmix_of_other_ops_is_declined():
    with pytest.raises(d.Declined, match="its ops are not all timm's AugmentOp"):
        make_check(auto_augment.AugMixAugment([T.RandomInvert()]), "pil")
