"""Cases for crops, resizes and warps."""

from functools import partial

import albumentations as A
import cv2
import timm.data.transforms as timm
from torchvision.transforms import InterpolationMode, v2

from support.catalogue.cases import (
    BICUBIC,
    BILINEAR,
    CATALOGUE,
    COORDINATES,
    EPS,
    NEAREST,
    ORANGE,
    PHOTO,
    ROUNDED,
    TIES,
    Case,
    add_draws,
    albumentations,
    in_timm,
    torchvision,
)
from support.releases import COMPILED_SCALE, MISSING_CLASSES


def in_v2(group, cls, *arguments, levels=(0, 0, 0), **keywords):
    """Like `torchvision`, for a transform that v1 lacks."""
    for form, tolerance in zip(("pil", "uint8", "float"), levels, strict=True):
        CATALOGUE.append(Case(group, "v2", form, partial(cls, *arguments, **keywords), tolerance))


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
albumentations(GROUP, A.D4)
if "SquareSymmetry" not in MISSING_CLASSES:
    albumentations(GROUP, A.SquareSymmetry)
for mode, px in ((cv2.BORDER_REFLECT_101, (-4, 9, 30, -2)), (cv2.BORDER_CONSTANT, (-9, 12))):
    albumentations(GROUP, A.CropAndPad, px, keep_size=False, border_mode=mode, fill=7, fill_mask=9)
albumentations(GROUP, A.CropAndPad, None, (-0.9, -0.2, -0.3, -0.95), keep_size=False)  # Too much.
in_v2(GROUP, v2.RandomZoomOut, 1, (1.1, 2), 0.9)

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
albumentations(GROUP, A.RandomScale, (-0.5, 0.6), levels=1)
albumentations(GROUP, A.RandomScale, 0.5, area_for_downscale="image", levels=1)
albumentations(GROUP, A.CropAndPad, None, (-0.3, 0.2), levels=1)
albumentations(GROUP, A.CropAndPad, ((-3, 2), (1, 5), (0, 9), (-4, -1)), levels=1)
in_v2(GROUP, v2.RandomResize, 20, 50, levels=ROUNDED)
in_v2(GROUP, v2.RandomShortestSize, [21, 30, 47], 60, levels=ROUNDED)
in_v2(GROUP, v2.ScaleJitter, (60, 44), (0.5, 2), levels=ROUNDED)

GROUP = "Downscale"
for limits in ((0.25, 0.25), (0.3, 0.3), (0.2, 1)):
    albumentations(GROUP, A.Downscale, limits)
for down, up in ((cv2.INTER_AREA, cv2.INTER_LINEAR), (cv2.INTER_LINEAR, cv2.INTER_AREA)):
    albumentations(GROUP, A.Downscale, (0.2, 0.9), {"downscale": down, "upscale": up}, levels=2)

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

EXACT = {"interpolation": cv2.INTER_NEAREST}  # See draws.py.
moves = partial(add_draws, "albumentations", COORDINATES)
moves(A.D4(), size=(32, 32))
if "SquareSymmetry" not in MISSING_CLASSES:
    moves(A.SquareSymmetry(p=0.8), size=(32, 32))
moves(A.RandomScale((-0.4, 0.1), p=1, **EXACT), size=(32, 46), marks=COMPILED_SCALE)
moves(A.CropAndPad((-2, 3), **EXACT))
moves(A.CropAndPad(None, (-0.1, 0.2), sample_independently=False, **EXACT), "all-sides-alike")
add_draws("albumentations", PHOTO, A.Downscale((0.3, 0.8), p=1))
moves = partial(add_draws, "v2", COORDINATES)
moves(v2.RandomResize(20, 24), size=(26, 36))
moves(v2.RandomShortestSize([14, 18, 24], 32), size=(26, 36))
moves(v2.ScaleJitter((30, 24), (0.5, 1.2)), size=(26, 38))
moves(v2.RandomZoomOut(0, (1, 1.4), 0.8), size=(42, 62))
