"""Cases for changes to tone and colour."""

from functools import partial

import albumentations as A
from torchvision.transforms import v2

from support.catalogue.cases import (
    CATALOGUE,
    EPS,
    PHOTO,
    ROUNDED,
    Case,
    add_draws,
    albumentations,
    torchvision,
)
from support.releases import COMPILED_HISTOGRAMS


def in_v2(group, cls, *arguments, levels=(0, 0, 0), strays=0.0, **keywords):
    """Like `torchvision`, for a transform that v1 lacks."""
    for form, tolerance in zip(("pil", "uint8", "float"), levels, strict=True):
        if tolerance is not None:
            build = partial(cls, *arguments, **keywords)
            CATALOGUE.append(Case(group, "v2", form, build, tolerance, strays))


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
albumentations(GROUP, A.Solarize, (0.2, 0.8))
albumentations(GROUP, A.Posterize, (2, 6))
albumentations(GROUP, A.Posterize, [(2, 6), (1, 3), (7, 7)])
albumentations(GROUP, A.InvertImg)
for mode in ("cv", "pil"):
    albumentations(GROUP, A.Equalize, mode=mode)
for method in ("cdf", "pil"):
    albumentations(GROUP, A.AutoContrast, method=method)
    albumentations(GROUP, A.AutoContrast, 7.5, method=method)

GROUP = "CLAHE"
albumentations(GROUP, A.CLAHE)
albumentations(GROUP, A.CLAHE, (1, 300), (3, 5))

GROUP = "Gamma and tone curves"
albumentations(GROUP, A.RandomGamma, (30, 250))
# The two sides approximate the normal distribution's quantiles differently.
albumentations(GROUP, A.RandomToneCurve, levels=1)
albumentations(GROUP, A.RandomToneCurve, 0.4, per_channel=True, levels=1)

GROUP = "Channel shifts, shuffles, dropout and sepia"
albumentations(GROUP, A.RGBShift, (-90, 20), (0, 0.5), 40)
albumentations(GROUP, A.ChannelShuffle)
albumentations(GROUP, A.ChannelDropout)
albumentations(GROUP, A.ChannelDropout, (2, 2), 99)
albumentations(GROUP, A.ToSepia)
in_v2(GROUP, v2.RandomChannelPermutation)

GROUP = "Photometric distortion"
in_v2(GROUP, v2.RandomPhotometricDistort, p=0.9, levels=ROUNDED)

GROUP = "JPEG compression"
albumentations(GROUP, A.ImageCompression)
albumentations(GROUP, A.ImageCompression, quality_range=(1, 100))
in_v2(GROUP, v2.JPEG, (1, 100), levels=(0, 0, None))

recolours = partial(add_draws, "albumentations", PHOTO)
recolours(A.CLAHE((1, 9), (2, 1), p=1))
recolours(A.AutoContrast(p=0.8), marks=COMPILED_HISTOGRAMS)
recolours(A.RandomGamma((40, 150), p=1))
recolours(A.RandomToneCurve(0.3, p=1))
recolours(A.RandomToneCurve(0.2, per_channel=True, p=1), "per-channel")
recolours(A.Solarize((0.2, 0.7), p=1))
recolours(A.Posterize((1, 3), p=1))
recolours(A.Posterize([(1, 2), (2, 4), (1, 3)], p=1), "per-channel")
recolours(A.RGBShift((-40, 10), (0, 30), (-3, 2), p=1))
recolours(A.ChannelShuffle(p=1))
recolours(A.ChannelDropout((1, 2), 250, p=1))
recolours(A.ImageCompression(quality_range=(3, 5), p=1))
add_draws("v2", PHOTO, v2.JPEG((3, 5)))
add_draws("v2", PHOTO, v2.RandomChannelPermutation())
add_draws(
    "v2", PHOTO, v2.RandomPhotometricDistort((0.5, 1.3), (0.4, 2), (0.2, 2), (-0.1, 0.2), 0.7)
)
