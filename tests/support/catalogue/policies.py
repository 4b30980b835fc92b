"""Cases for augmentation policies."""

import timm.data.auto_augment as policies
import torchvision.transforms as T
from PIL import Image
from torchvision.transforms import v2

from support.catalogue.cases import (
    BILINEAR,
    EPS,
    NEAREST,
    ORANGE,
    PHOTO,
    add_draws,
    in_timm,
    torchvision,
)
from support.releases import OBLONG_AUG_MIX

GROUP = "torchvision's policies"
torchvision(GROUP, "RandAugment", 1, 13, levels=(0, 1, None))
torchvision(GROUP, "RandAugment", 1, 20, interpolation=BILINEAR, fill=9, levels=(1, 1, None))
torchvision(
    GROUP, "TrivialAugmentWide", interpolation=BILINEAR, levels=(1, 1, EPS), only=("v1", "float")
)
for policy in T.AutoAugmentPolicy:
    torchvision(GROUP, "AutoAugment", policy, fill=ORANGE, levels=(0, None, None))
torchvision(GROUP, "AugMix", 7, 2, 1, 0.6, fill=1, levels=(1, 1, EPS), only=("v1", "float"))
torchvision(GROUP, "AugMix", 4, 2, all_ops=False, interpolation=NEAREST, levels=(1, None, None))
# Few short chains keep the libraries quick, and leave each op visible in the blend.
add_draws("v1", PHOTO, T.AugMix(8, 1, alpha=3.0, all_ops=False, interpolation=NEAREST))
add_draws("v2", PHOTO, v2.AugMix(9, 1, 1, alpha=0.4))

GROUP = "timm's policies"
for name in policies.NAME_TO_OP:
    is_warp = name.startswith(("Rotate", "Shear", "Translate"))
    hparams = {"translate_const": 12, "img_mean": ORANGE, "magnitude_std": 3}
    in_timm(GROUP, policies.AugmentOp, name, 1, 7, hparams, levels=int(is_warp))
    if is_warp:
        hparams = {
            "translate_const": 12,
            "interpolation": Image.NEAREST,
            "magnitude_std": float("inf"),
        }
        in_timm(GROUP, policies.AugmentOp, name, 0.7, 9, hparams)


class Ops(list):
    """A list of ops whose text is short enough for a test's name."""

    def __str__(self):
        return "+".join(op.name for op in self)


# These ops are exact, so the blend must be too.
names = ["Equalize", "Invert", "PosterizeIncreasing", "SolarizeAdd"]
exact = Ops(policies.augmix_ops(6, {"magnitude_std": float("inf")}, names))
for blended in (False, True):
    in_timm(GROUP, policies.AugMixAugment, exact, 0.7, blended=blended)
in_timm(GROUP, policies.AugMixAugment, Ops(policies.augmix_ops(5)), 1.0, 4, 1, levels=1)
add_draws("timm", PHOTO, policies.AugMixAugment(exact, 0.5, 2), marks=OBLONG_AUG_MIX)
