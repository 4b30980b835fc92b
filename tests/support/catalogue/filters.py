"""Cases for filters, noise and erasing."""

import itertools
from functools import partial

import albumentations as A
from timm.data.random_erasing import RandomErasing
from torchvision.transforms import v2

from support.catalogue.cases import (
    CATALOGUE,
    COORDINATES,
    EPS,
    ORANGE,
    PHOTO,
    ROUNDED,
    Case,
    add_draws,
    albumentations,
    in_timm,
    torchvision,
)
from support.releases import COMPILED_MOTION_BLUR, MISSING_CLASSES, is_older

NOISY_FORMS = ("float",) if is_older("torchvision", "0.24") else ("float", "uint8")

GROUP = "Sharpness and blur"
for factor in (0.3, 1.8):
    torchvision(GROUP, "RandomAdjustSharpness", factor, 0.9, levels=ROUNDED)
torchvision(GROUP, "GaussianBlur", (9, 5), levels=(1, 1, EPS))
albumentations(GROUP, A.GaussianBlur, levels=1)
albumentations(GROUP, A.GaussianBlur, (3, 9), (0.1, 2), levels=1)
albumentations(GROUP, A.Blur)
albumentations(GROUP, A.Blur, (9, 23))
albumentations(GROUP, A.MedianBlur)
albumentations(GROUP, A.MedianBlur, (15, 21))
albumentations(GROUP, A.MotionBlur, levels=1)
albumentations(GROUP, A.MotionBlur, (9, 15), allow_shifted=False, angle_range=(20, 110), levels=1)
albumentations(GROUP, A.Sharpen, levels=1)
albumentations(GROUP, A.Emboss, (0.1, 1), (0, 2), levels=1)
# A difference from the blurred image that equals the threshold may count as above it, or not.
albumentations(GROUP, A.UnsharpMask, (3, 13), levels=1, strays=0.002)
albumentations(GROUP, A.UnsharpMask, (5, 9), (0.5, 2), (0.5, 1), 25, levels=1, strays=0.002)

# At a fixed quantile, noise is the same everywhere. test_kernel_filters.py covers the rest.
GROUP = "Noise"
albumentations(GROUP, A.GaussNoise, mean_range=(-0.1, 0.3), levels=1)
albumentations(GROUP, A.GaussNoise, per_channel=False, noise_scale_factor=0.3, levels=1)
for per_channel, elementwise in itertools.product((False, True), repeat=2):
    albumentations(GROUP, A.MultiplicativeNoise, (0.5, 1.6), per_channel, elementwise, levels=1)
albumentations(GROUP, A.ISONoise, levels=1)
albumentations(GROUP, A.ISONoise, (0.5, 1), (0.4, 0.9), levels=1)
albumentations(GROUP, A.ISONoise, (0.1, 1), (1, 9), levels=1)
if "GaussianNoise" not in MISSING_CLASSES:
    for form, clip in itertools.product(NOISY_FORMS, (True, False)):
        build = partial(v2.GaussianNoise, 0.05, 0.2, clip)
        CATALOGUE.append(Case(GROUP, "v2", form, build, 1 if form == "uint8" else EPS))
    add_draws("v2", PHOTO, v2.GaussianNoise(0.02, 0.05), form=NOISY_FORMS[-1])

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
albumentations(GROUP, A.Erasing)
albumentations(GROUP, A.Erasing, (0.02, 0.5), (0.5, 2), fill="random", fill_mask=7)
albumentations(GROUP, A.GridDropout, fill=ORANGE, fill_mask=255)
albumentations(GROUP, A.GridDropout, 0.3, False, (3, 7), shift_xy=(1, 4), fill="random_uniform")
albumentations(GROUP, A.GridDropout, 1, holes_number_xy=(3, 7), fill="random", fill_mask=0)

moves, recolours = (partial(add_draws, "albumentations", probe) for probe in (COORDINATES, PHOTO))
recolours(A.Blur((3, 7), p=1))
recolours(A.MedianBlur((3, 7), p=1))
recolours(
    A.MotionBlur((3, 7), angle_range=(10, 120), direction_range=(-0.4, 1), p=1),
    marks=COMPILED_MOTION_BLUR,
)
recolours(A.Sharpen((0.1, 0.6), (0.3, 1.2), p=1))
recolours(A.Emboss((0.1, 0.6), (0.3, 1.2), p=1))
recolours(A.UnsharpMask((3, 7), (0.4, 2), (0.2, 1), 3, p=1))
# The library gives OpenCV a 16-bit seed, so its first value has hardly any noise. It is cut off.
recolours(A.GaussNoise(std_range=(0.02, 0.1), mean_range=(-0.05, 0.1), p=1), size=(22, 26))
recolours(A.MultiplicativeNoise((0.6, 1.2), per_channel=True, p=1))
recolours(A.ISONoise((0.2, 1), (0.3, 2), p=1))
moves(A.Erasing((0.05, 0.6), (0.5, 2), fill="random_uniform", p=1))
moves(A.GridDropout(0.4, unit_size_range=(8, 11), p=1))
