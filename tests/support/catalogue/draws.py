"""Cases for the test of random draws."""

import warnings
from functools import partial

import albumentations as A
import cv2
import timm.data.auto_augment as policies
import timm.data.transforms as timm
import torch
import torchvision.transforms as T
from timm.data import random_erasing
from torchvision.transforms import v2

from support.catalogue.cases import COORDINATES, PHOTO, add_draws
from support.releases import COMPILED_BLUR_AND_HSV, COMPILED_WARPS

# Settings are lopsided, so that a wrong sign or axis shows. Ranges of integers are short, so that
# a missing end shows. The members of a container do not commute, so that their order shows.
for library, t in (("v1", T), ("v2", v2)):
    moves, recolours = partial(add_draws, library, COORDINATES), partial(add_draws, library, PHOTO)
    moves(t.RandomHorizontalFlip(0.8))
    moves(t.RandomVerticalFlip(0.8))
    moves(t.RandomCrop((28, 41)))
    moves(t.RandomCrop((30, 44), padding=(1, 2, 3, 4)), "padded")
    moves(t.RandomCrop((36, 40), padding=(0, 1), pad_if_needed=True), "too-large")
    moves(t.RandomResizedCrop(24))
    moves(t.RandomResizedCrop(24, scale=(0.7, 1), ratio=(0.4, 1.1)), "often-falls-back")
    moves(t.RandomRotation((-20, 50)))
    moves(t.RandomAffine((-10, 30), (0.1, 0.2), (0.8, 1.4), (-20, 5, 0, 30)))
    moves(t.RandomErasing(0.8, (0.1, 0.7), (0.2, 2), value="random"), form="float")
    recolours(t.ColorJitter((0.5, 1.3), (0.4, 1.4), (0.2, 2), (-0.1, 0.2)))
    recolours(t.GaussianBlur(5, (0.3, 1.2)))
    recolours(t.RandomAdjustSharpness(3, 0.8))
    recolours(t.RandomAutocontrast(0.8))
    recolours(t.RandomEqualize(0.8))
    recolours(t.RandomGrayscale(0.8))
    recolours(t.RandomInvert(0.8))
    recolours(t.RandomPosterize(2, 0.8))
    recolours(t.RandomSolarize(99, 0.8))
    recolours(t.AutoAugment(T.AutoAugmentPolicy.SVHN))
    recolours(t.RandAugment(2, 15))
    recolours(t.TrivialAugmentWide(5))
    moves(t.Compose([t.RandomHorizontalFlip(0.3), t.RandomVerticalFlip(0.6)]))
    moves(t.RandomApply([t.RandomHorizontalFlip(0.7), t.RandomVerticalFlip(0.6)], 0.8))
    members = [t.RandomSolarize(99, 1), t.RandomInvert(0.8), t.RandomPosterize(2, 1)]
    recolours(t.RandomChoice(members, [1, 5, 2]))
    recolours(t.RandomChoice(members), "unweighted")
    recolours(t.RandomOrder(members))

add_draws("torch", COORDINATES, torch.nn.Sequential(*[T.RandomVerticalFlip(0.8)] * 2), "repeated")

moves, recolours = partial(add_draws, "timm", COORDINATES), partial(add_draws, "timm", PHOTO)
moves(timm.RandomCropOrPad((33, 42)))
moves(timm.RandomResizedCropAndInterpolation(24))
recolours(timm.RandomResizedCropAndInterpolation(40, (1, 1), (1, 1), "random"), "interpolation")
recolours(timm.ResizeKeepRatio(36, interpolation="random"), "interpolation")
for note, is_area in (("side", False), ("area", True)):
    resize = timm.ResizeKeepRatio(22, 0.5, "bilinear", 0.8, (0.6, 1.4), is_area, 0.7, (0.5, 1.5))
    moves(resize, note, size=(36, 46))
for mode, count in (("const", 1), ("rand", 2), ("pixel", 3)):
    eraser = random_erasing.RandomErasing(0.8, mode=mode, max_count=count, device="cpu")
    moves(eraser, mode, form="float")
for name in policies.NAME_TO_OP:
    hparams = {"translate_const": 12, "magnitude_std": 2}
    is_warp = name.startswith(("Rotate", "Shear", "Translate"))
    (moves if is_warp else recolours)(policies.AugmentOp(name, 0.8, 6, hparams), name)
recolours(policies.AugmentOp("Brightness", 1, 8, {"magnitude_std": float("inf")}), "uniform")
recolours(policies.AugmentOp("Brightness", 1, 9, {"magnitude_std": 4, "magnitude_max": 12}), "max")
recolours(policies.AugmentOp("TranslateX", 1, 5, {"translate_const": 5}), "interpolation")
recolours(policies.auto_augment_transform("3a", {}))
recolours(policies.auto_augment_transform("original", {}), "pairs")
members = [policies.AugmentOp(name, 0.9, 6) for name in ("Solarize", "Invert", "Posterize")]
recolours(policies.RandAugment(members, 2))
recolours(policies.RandAugment(members, 2, [0.1, 0.6, 0.3]), "weighted")

moves, recolours = (partial(add_draws, "albumentations", probe) for probe in (COORDINATES, PHOTO))
warps = partial(moves, marks=COMPILED_WARPS)
moves(A.HorizontalFlip(p=0.8))
moves(A.VerticalFlip(p=0.8))
moves(A.Transpose(p=0.8), size=(32, 32))
moves(A.RandomRotate90(p=1), size=(32, 32))
moves(A.RandomCrop(28, 41))
moves(A.RandomCrop(33, 41, pad_if_needed=True, pad_position="random"), "padded")
moves(A.CenterCrop(33, 46, pad_if_needed=True, pad_position="random"))
moves(A.PadIfNeeded(33, 46, position="random"))
# OpenCV's other filters round down more often than our kernels do, which this test would notice.
EXACT = {"interpolation": cv2.INTER_NEAREST}
moves(A.RandomResizedCrop((24, 24), **EXACT))
moves(A.RandomResizedCrop((24, 24), (0.7, 1), (0.4, 1.1), **EXACT), "often-falls-back")
moves(A.RandomSizedCrop((22, 26), (24, 24), 1.5, **EXACT))
moves(A.LongestMaxSize([20, 26, 32], **EXACT), size=(24, 34))
moves(A.SmallestMaxSize([14, 18, 22], **EXACT), size=(24, 34))
warps(A.Rotate((-20, 50), p=1))
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "ShiftScaleRotate is a special case")
    warps(A.ShiftScaleRotate((-0.1, 0.2), (-0.2, 0.4), (-10, 30), p=1))
warps(A.Affine((0.8, 1.4), (-0.2, 0.1), rotate=(0, 40), shear=(-20, 9), p=1))
warps(A.Affine(shear=(-30, 20), p=1), "shear")
warps(A.Affine((0.7, 2), balanced_scale=True, p=1), "balanced")
warps(A.Affine((0.8, 1.4), translate_px=(-1, 2), keep_ratio=True, p=1), "keep-ratio")
moves(A.CoarseDropout((1, 3), (0.1, 0.5), (0.2, 0.4), fill="random_uniform", p=1))
moves(A.CoarseDropout((1, 1), (9, 11), (20, 23), fill="random", p=1), "in-pixels")
recolours(A.ToGray(p=0.8))
recolours(A.RandomBrightnessContrast((-0.1, 0.3), (-0.5, 0.2), p=1))
recolours(A.RandomBrightnessContrast(0.4, 0.5, False, p=1), "by-mean")
recolours(A.RandomBrightnessContrast(0.4, 0.5, ensure_safe_range=True, p=1), "safe")
# Even with fixed parameters, OpenCV's HSV conversion is 1/255 above ours in a third of the values.
through_hsv = partial(recolours, noise=1.5)
through_hsv(A.ColorJitter((0.5, 1.3), (0.4, 1.4), (0.2, 2), (-0.1, 0.2), p=1))
through_hsv(A.HueSaturationValue((-10, 30), (-60, 20), (-20, 40), p=1), marks=COMPILED_BLUR_AND_HSV)
recolours(A.GaussianBlur((3, 7), (0.5, 3), p=1), marks=COMPILED_BLUR_AND_HSV)
recolours(A.GaussianBlur(0, (0.3, 1.5), p=1), "size-from-sigma", marks=COMPILED_BLUR_AND_HSV)
for cls, *arguments in (
    (A.Compose,),
    (A.Sequential,),
    (A.OneOf,),
    (A.SomeOf, 2, False),
    (A.SomeOf, 3, True),
    (A.RandomOrder, 2, False),
    (A.RandomOrder, 3, True),
):
    members = [A.Transpose(p=0.9), A.HorizontalFlip(p=0.6), A.ToGray(p=0.3)]
    note = "with-replacement" if True in arguments else ""
    moves(cls(members, *arguments, p=0.8), note, size=(28, 28))
