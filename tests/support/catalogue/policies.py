"""Cases for augmentation policies."""

import timm.data.auto_augment as policies
import torchvision.transforms as T
from PIL import Image

from support.catalogue.cases import BILINEAR, EPS, ORANGE, in_timm, torchvision

GROUP = "torchvision's policies"
torchvision(GROUP, "RandAugment", 1, 13, levels=(0, 1, None))
torchvision(GROUP, "RandAugment", 1, 20, interpolation=BILINEAR, fill=9, levels=(1, 1, None))
torchvision(
    GROUP, "TrivialAugmentWide", interpolation=BILINEAR, levels=(1, 1, EPS), only=("v1", "float")
)
for policy in T.AutoAugmentPolicy:
    torchvision(GROUP, "AutoAugment", policy, fill=ORANGE, levels=(0, None, None))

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
