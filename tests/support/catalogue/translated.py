"""The cases for AlbumentationsX: those that `export.py` saved, and some for what is new in it."""

import inspect
import os
import pickle
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import albumentations as A
import cv2

from ffcv_bridge.adapters.albumentationsx.settings import UNDERSTOOD, Understood
from support.catalogue.cases import (
    CATALOGUE,
    COORDINATES,
    DRAW_CASES,
    PHOTO,
    add_draws,
    albumentations,
)

# At a fixed quantile, a normalized grid puts whole rows halfway between two pixels. The tests of
# masks skip this group, and test_albumentationsx.py compares all other positions.
GRIDS = "Normalized grid distortions"


def list_old_names(name):
    """The names that an argument may have had in albumentations."""
    stem = name.replace("_range", "")
    others = {"angle_range": "limit", "ensure_safe_output": "ensure_safe_range"}
    return name, name.replace("_range", "_limit"), stem, others.get(name)


def translate(name, settings):
    """Return a function that builds the transform with as many of the settings as it still has."""
    cls, keywords = getattr(A, name), {}
    for new, parameter in inspect.signature(cls).parameters.items():
        old = next((former for former in list_old_names(new) if former in settings), None)
        if new == "transforms":
            keywords[new] = [translate(*child)() for child in settings[new]]
        elif old and settings[old] != parameter.default:
            keywords[new] = settings[old]
    return partial(cls, **keywords)


def is_compiled(name, settings):
    children = settings.get("transforms")
    return all(is_compiled(*child) for child in children) if children else name in UNDERSTOOD


def is_declined(build):
    """Whether a case needs settings that are compiled for albumentations alone."""
    settings, required = build.keywords, UNDERSTOOD.get(build.func.__name__, Understood()).required
    if any(settings.get(name, value) != value for name, value in required.items()):
        return True
    return settings.get("ensure_safe_output") and not settings.get("brightness_by_max")


cases, draws = pickle.loads(Path(os.environ["EXPORTED_CASES"]).read_bytes())
for case in cases:
    if is_compiled(*case.build) and not is_declined(build := translate(*case.build)):
        has_ties = build.func is A.GridDistortion and build.keywords.get("normalized", True)
        CATALOGUE.append(replace(case, build=build, group=GRIDS if has_ties else case.group))
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "ShiftScaleRotate is a special case")
    for case in draws:
        if is_compiled(*case.transform) and not is_declined(build := translate(*case.transform)):
            DRAW_CASES.append(replace(case, transform=build()))

moves, recolours = (partial(add_draws, "albumentations", probe) for probe in (COORDINATES, PHOTO))

GROUP = "Crops, padding, flips and right angles"
albumentations(GROUP, A.RandomRotate90, group_element="r270")
albumentations(GROUP, A.RandomRotate90, group_elements=("r180", "r90"))
moves(A.RandomRotate90(group_elements=("r180", "r90")), "some", size=(32, 32))

GROUP = "Resizes"
EXACT = {"size": (24, 24), "interpolation": cv2.INTER_NEAREST}
RARELY_FITS = {"scale": (0.5, 1), "ratio": (0.2, 1.1)}
for settings in (
    RARELY_FITS,
    RARELY_FITS | {"sampling_method": "uniform_scale"},
    {"ratio": (1.5, 1.5)},
    {"scale": (0.6, 0.6)},
    {"scale": (0, 0.004), "ratio": (0.1, 30)},  # Some windows are under a pixel wide.
    {"scale": (0.9, 1), "ratio": (3, 4)},  # None fits.
):
    albumentations(GROUP, A.RandomResizedCrop, **EXACT, **settings)
moves(A.RandomResizedCrop(**EXACT, **RARELY_FITS, sampling_method="uniform_scale"), "uniform")
EACH_AXIS = {"scale_range": {"x": (-0.4, 0), "y": (-0.2, 0.1)}, "interpolation": cv2.INTER_NEAREST}
albumentations(GROUP, A.RandomScale, **EACH_AXIS)
moves(A.RandomScale(**EACH_AXIS, p=1), "each-axis", size=(34, 46))

GROUP = "Rotation, shear and shift, interpolated"
albumentations(GROUP, A.Affine, rotate=(-40, 40), levels=1)
moves(A.Affine((1.2, 1.6), balanced_scale=True, p=1), "balanced-above-1")

GROUP = "Perspective and distortions, interpolated"
albumentations(GRIDS, A.GridDistortion, 12, levels=1)  # Some images have fewer pixels a side.
albumentations(GROUP, A.ElasticTransform, (0.05, 0.16), (4, 5), fill=90, fill_mask=7, levels=1)
moves(A.ElasticTransform((0.02, 0.16), (4, 5), p=1), "coarse")

GROUP = "Sharpness and blur"
for threshold in (0, 3, 40):  # With an amount of 1 nothing is rounded, so the blur must be exact.
    albumentations(GROUP, A.UnsharpMask, (3, 31), (0, 0), (1, 1), threshold)
    albumentations(GROUP, A.UnsharpMask, (3, 15), (0.2, 5), (1, 1), threshold)

GROUP = "Brightness, contrast, saturation and grey"
albumentations(GROUP, A.ColorJitter, (0.4, 1.9), (0.3, 1.8), (1, 1), (0, 0), levels=1)
recolours(A.ColorJitter((1.8, 2.4), (0.1, 0.5), (0.5, 1), (0, 0), p=1), "clipping")
