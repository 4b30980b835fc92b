"""The two kinds of cases: one compares pixels with the library's, the other random draws."""

import warnings
from dataclasses import dataclass
from functools import partial

import albumentations as A
import timm.data.transforms as timm
import torchvision.transforms as T
from timm.data.auto_augment import AugMixAugment
from torchvision.transforms import InterpolationMode, v2

from support.distributions import NOISE
from support.releases import COMPILED_HISTOGRAMS, is_older, needs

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
        if self.build.func is A.AutoContrast or settings.get("mode") == "pil":
            return [COMPILED_HISTOGRAMS]
        if self.build.func is timm.RandomCropOrPad and settings.get("padding_mode") == "reflect":
            return [needs("numpy", "2", "periodic reflection for padding wider than the image")]
        return []

    @property
    def may_fall_back(self):
        """Whether the installed release is an older one that is known to compute other pixels."""
        is_warp = self.group.startswith(("Rotation", "Perspective"))
        if is_warp and self.library == "albumentations":
            return is_older("cv2", "5")
        if self.build.func in (A.MotionBlur, A.RandomScale):
            return is_older("albumentations", "2.0.8")
        if self.build.func in (T.ElasticTransform, v2.ElasticTransform):
            return is_older("torchvision", "0.29")  # 0.18 divides each shift by the other side.
        if self.build.func is AugMixAugment:
            return is_older("timm", "1.0.32")  # 1.0.8 fails on images that are not square.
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


# Each probe is the middle of a dataset's first image. Small probes keep the libraries quick.
COORDINATES = "coordinates", (30, 44)  # Each pixel tells where it came from.
PHOTO = "copies", (24, 28)


@dataclass(frozen=True)
class DrawCase:
    """`form` is as in `Case`. Outputs of varying size are padded or cut to `size`."""

    name: str
    transform: object
    probe: tuple
    form: str
    size: tuple | None
    noise: float
    marks: object


DRAW_CASES = []


def add_draws(library, probe, transform, note="", form=None, size=None, noise=NOISE, marks=()):
    name = "-".join(filter(None, [library, type(transform).__name__, note]))
    form = form or ("array" if library == "albumentations" else "pil")
    DRAW_CASES.append(DrawCase(name, transform, probe, form, size, noise, marks))
