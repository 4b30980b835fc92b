"""Every compiled transform, with settings that reach each path of its kernels."""

import warnings
from dataclasses import dataclass
from functools import partial

import albumentations as A
import cv2
import timm.data.auto_augment as policies
import timm.data.transforms as timm
import torchvision.transforms as T
from PIL import Image
from timm.data.random_erasing import RandomErasing
from torchvision.transforms import InterpolationMode, v2

from support.releases import is_older, needs

NEAREST, BILINEAR, BICUBIC = (InterpolationMode(n) for n in ("nearest", "bilinear", "bicubic"))
ORANGE = (250, 120, 10)


@dataclass(frozen=True)
class Case:
    """`form` is "pil", "array", "uint8" or "float"; the last two are tensors.

    No value may differ from the library's by over `levels` / 255, except a fraction `strays`.
    """

    group: str
    library: str
    form: str
    build: object
    levels: float
    strays: float = 0.0

    @property
    def name(self):
        arguments = [
            *map(str, self.build.args),
            *(f"{k}={v}" for k, v in self.build.keywords.items()),
        ]
        text = f"{self.library}-{self.form}-{self.build.func.__name__}({','.join(arguments)})"
        return text.replace(" ", "").replace("InterpolationMode.", "")

    @property
    def marks(self):
        """Skips for the settings that an older release lacks."""
        settings = self.build.keywords
        if "area_for_downscale" in settings:
            return [needs("albumentations", "2.0.8", "area_for_downscale")]
        if self.build.func is timm.RandomCropOrPad and settings.get("padding_mode") == "reflect":
            return [needs("numpy", "2", "periodic reflection for padding wider than the image")]
        return []

    @property
    def may_fall_back(self):
        """Whether the installed release is an older one that is known to compute other pixels."""
        if self.build.func in (A.Affine, A.Rotate, A.ShiftScaleRotate):
            return is_older("cv2", "5")
        is_changed = self.build.func in (A.GaussianBlur, A.HueSaturationValue)
        return is_changed and is_older("albumentations", "2.0.5")

    def make(self):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return self.build()


CATALOGUE = []
TIES = 0.02  # A position on the boundary of two pixels may take either, by float32 rounding.


def torchvision(group, name, *arguments, levels=(0, 0, 0), only=None, **keywords):
    """`levels` has the tolerances for PIL images, uint8 and float tensors. None skips one."""
    for library, module in (("v1", T), ("v2", v2)):
        for form, tolerance in zip(("pil", "uint8", "float"), levels, strict=True):
            if tolerance is not None and (library, form) != only:
                build = partial(getattr(module, name), *arguments, **keywords)
                CATALOGUE.append(Case(group, library, form, build, tolerance))


def in_timm(group, cls, *arguments, levels=0, form="pil", **keywords):
    CATALOGUE.append(Case(group, "timm", form, partial(cls, *arguments, **keywords), levels))


def albumentations(group, cls, *arguments, levels=0, strays=0.0, **keywords):
    build = partial(cls, *arguments, **{"p": 1} | keywords)
    CATALOGUE.append(Case(group, "albumentations", "array", build, levels, strays))


EPS = 0.02  # In units of 1/255: the error of floats that were summed in another order.
ROUNDED = (0, 1, EPS)

GROUP = "Crops, padding, flips and right angles"
torchvision(GROUP, "RandomHorizontalFlip")
torchvision(GROUP, "RandomVerticalFlip", 0.7)
torchvision(GROUP, "CenterCrop", (30, 41))
torchvision(GROUP, "Pad", (1, 2, 3, 4), fill=1)
torchvision(GROUP, "Pad", (5, 2), fill=ORANGE, levels=(0, None, None))
torchvision(GROUP, "RandomCrop", (20, 24))
torchvision(GROUP, "RandomCrop", 32, padding=(1, 2, 3, 4), pad_if_needed=True)
for mode in ("edge", "reflect", "symmetric"):
    torchvision(GROUP, "Pad", (3, 4), padding_mode=mode)
    torchvision(GROUP, "RandomCrop", 20, padding=4, pad_if_needed=True, padding_mode=mode)
for cls in (timm.CenterCropOrPad, timm.RandomCropOrPad):
    in_timm(GROUP, cls, (40, 31), fill=ORANGE)
    in_timm(GROUP, cls, (40, 31), padding_mode="reflect")
in_timm(GROUP, timm.TrimBorder, 3)
for cls in (A.HorizontalFlip, A.VerticalFlip, A.Transpose, A.RandomRotate90):
    albumentations(GROUP, cls, p=0.9)
albumentations(GROUP, A.Crop, 2, 3, 20, 15)
for cls in (A.RandomCrop, A.CenterCrop):
    albumentations(GROUP, cls, 20, 15)
    albumentations(GROUP, cls, 40, 45, pad_if_needed=True, pad_position="random", fill=ORANGE)
for mode, position in enumerate(("center", "top_left", "top_right", "bottom_left", "bottom_right")):
    albumentations(GROUP, A.PadIfNeeded, 50, 71, position=position, border_mode=mode, fill=7)
albumentations(GROUP, A.Pad, (1, 2, 3, 4), fill=ORANGE)
albumentations(GROUP, A.PadIfNeeded, None, None, 16, 7)

GROUP = "Resizes"
for mode in (BILINEAR, BICUBIC):
    torchvision(GROUP, "Resize", (40, 56), mode, levels=ROUNDED)
    torchvision(GROUP, "Resize", 30, mode, max_size=36, levels=ROUNDED)
    torchvision(GROUP, "RandomResizedCrop", 33, interpolation=mode, levels=ROUNDED)
for mode in (NEAREST, InterpolationMode.LANCZOS):
    torchvision(GROUP, "RandomResizedCrop", (45, 36), interpolation=mode, levels=(0, None, None))
torchvision(GROUP, "RandomResizedCrop", (45, 36), interpolation=NEAREST, levels=(None, 0, 0))
torchvision(GROUP, "Resize", (40, 56), antialias=False, levels=(None, 1, EPS))
torchvision(GROUP, "Resize", 35, BICUBIC, antialias=False, levels=(None, None, EPS))
in_timm(GROUP, timm.RandomResizedCropAndInterpolation, (33, 40), interpolation="random")
in_timm(GROUP, timm.ResizeKeepRatio, (33, 40), longest=1, interpolation="bicubic")
in_timm(GROUP, timm.ResizeKeepRatio, 36, 0.3, "random", 0.6, (0.5, 2), True, 0.4, (0.7, 1.4))
for mode in (cv2.INTER_NEAREST, cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_AREA):
    albumentations(GROUP, A.Resize, 40, 29, mode, levels=int(mode != cv2.INTER_NEAREST))
albumentations(GROUP, A.RandomResizedCrop, (33, 40), levels=1)
albumentations(GROUP, A.RandomResizedCrop, (33, 40), area_for_downscale="image", levels=1)
for cls, *sizes in (
    (A.Resize, 40, 29),
    (A.SmallestMaxSize, 33),
    (A.RandomResizedCrop, (33, 40)),
    (A.RandomSizedCrop, (10, 50), (33, 40)),
):
    albumentations(GROUP, cls, *sizes, area_for_downscale="image_mask", levels=1)
albumentations(GROUP, A.RandomSizedCrop, (10, 50), (33, 40), 1.3, levels=1)
for cls in (A.SmallestMaxSize, A.LongestMaxSize):
    albumentations(GROUP, cls, [30, 47], levels=1)
    albumentations(GROUP, cls, max_size_hw=(30, 50), area_for_downscale="image", levels=1)
    albumentations(GROUP, cls, None, max_size_hw=(None, 50), levels=1)

GROUP = "Rotation, shear and shift, nearest"
AFFINE = {"degrees": 40, "translate": (0.1, 0.2), "scale": (0.7, 1.4), "shear": (-9, 20, -15, 5)}
torchvision(GROUP, "RandomRotation", 180)
torchvision(GROUP, "RandomRotation", 50, expand=True, fill=1)
torchvision(GROUP, "RandomRotation", (90, 90), expand=True)
torchvision(GROUP, "RandomAffine", **AFFINE, center=(3, 5))
torchvision(GROUP, "RandomAffine", 0, (0.3, 0.3), (0.5, 2))
for scale in (0.5, 0.8, 1.2, 1.5):  # These put whole rows on the boundary of two pixels.
    torchvision(GROUP, "RandomAffine", 0, scale=(scale, scale))
torchvision(GROUP, "RandomAffine", 0, shear=(45, 45))
torchvision(GROUP, "RandomRotation", (90, 90))
albumentations(GROUP, A.Rotate, 90, cv2.INTER_NEAREST, cv2.BORDER_REFLECT_101, strays=TIES)

GROUP = "Rotation, shear and shift, interpolated"
torchvision(GROUP, "RandomRotation", 70, BILINEAR, center=(9, 4), levels=(1, 1, EPS))
torchvision(GROUP, "RandomRotation", (90, 90), BILINEAR, levels=(1, 1, EPS))
torchvision(GROUP, "RandomAffine", **AFFINE, interpolation=BILINEAR, fill=1, levels=(1, 1, EPS))
torchvision(
    GROUP, "RandomAffine", **AFFINE, interpolation=BICUBIC, fill=ORANGE, levels=(1, None, None)
)
AFFINE = {"scale": (0.7, 1.4), "rotate": (-40, 40), "shear": {"x": (-9, 20), "y": (-15, 5)}}
for mode in range(5):
    albumentations(GROUP, A.Affine, **AFFINE, border_mode=mode, fill=ORANGE, levels=1)
albumentations(GROUP, A.Affine, **AFFINE, interpolation=cv2.INTER_CUBIC, levels=1)
albumentations(
    GROUP, A.Affine, {"x": (0.5, 2), "y": (1.1, 1.5)}, (-0.2, 0.1), balanced_scale=True, levels=1
)
albumentations(GROUP, A.Affine, (0.5, 2), translate_px=(-5, 9), keep_ratio=True, levels=1)
albumentations(GROUP, A.ShiftScaleRotate, levels=1)
albumentations(GROUP, A.Rotate, fill=200, levels=1)

GROUP = "Brightness, contrast, saturation and grey"
for quality in ("brightness", "contrast", "saturation"):
    torchvision(GROUP, "ColorJitter", **{quality: 0.9}, levels=ROUNDED)
    still = dict.fromkeys(("brightness", "contrast", "saturation", "hue"), 0)
    albumentations(GROUP, A.ColorJitter, **still | {quality: 0.9})
for channels in (1, 3):
    torchvision(GROUP, "Grayscale", channels, levels=(0, 0, EPS))
torchvision(GROUP, "RandomGrayscale", 0.6, levels=(0, 0, EPS))
albumentations(GROUP, A.ToGray)
albumentations(GROUP, A.RandomBrightnessContrast, 0.5, 0.6)
albumentations(GROUP, A.RandomBrightnessContrast, brightness_by_max=False, levels=1)
albumentations(GROUP, A.RandomBrightnessContrast, 0.5, 0.6, ensure_safe_range=True, levels=1)

GROUP = "Hue"
torchvision(GROUP, "ColorJitter", hue=0.5, levels=ROUNDED)
albumentations(GROUP, A.ColorJitter, 0, 0, 0, 0.5, levels=1)
albumentations(GROUP, A.HueSaturationValue, levels=1)

GROUP = "Solarize, posterize, invert, equalize, autocontrast"
torchvision(GROUP, "RandomSolarize", 130, 0.9, levels=(0, 0, None))
torchvision(GROUP, "RandomSolarize", 0.4, 0.9, levels=(None, None, 0))
torchvision(GROUP, "RandomPosterize", 3, 0.9, only=("v1", "float"))
torchvision(GROUP, "RandomInvert", 0.9)
torchvision(GROUP, "RandomEqualize", 0.9, only=("v1", "float"))
torchvision(GROUP, "RandomAutocontrast", 0.9, levels=ROUNDED)

GROUP = "Sharpness and blur"
for factor in (0.3, 1.8):
    torchvision(GROUP, "RandomAdjustSharpness", factor, 0.9, levels=ROUNDED)
torchvision(GROUP, "GaussianBlur", (9, 5), levels=(1, 1, EPS))
albumentations(GROUP, A.GaussianBlur, levels=1)
albumentations(GROUP, A.GaussianBlur, (3, 9), (0.1, 2), levels=1)

GROUP = "Erasing and dropout"
torchvision(GROUP, "RandomErasing", 0.9, value=(9, 0, 200), levels=(None, 0, 0))
torchvision(GROUP, "RandomErasing", 0.9, value="random", levels=(None, None, EPS))
for mode in ("const", "rand", "pixel"):
    in_timm(
        GROUP, RandomErasing, 0.9, mode=mode, max_count=3, device="cpu", form="float", levels=EPS
    )
for fill in (0, ORANGE, "random", "random_uniform"):
    albumentations(GROUP, A.CoarseDropout, fill=fill)
albumentations(GROUP, A.CoarseDropout, (2, 5), (3, 12), (2, 40))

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
