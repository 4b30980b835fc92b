"""Cases for warps that are not affine."""

from functools import partial

import albumentations as A
import cv2
import torchvision.transforms as T
from torchvision.transforms import v2

from support.catalogue.cases import (
    BICUBIC,
    COORDINATES,
    EPS,
    NEAREST,
    ORANGE,
    TIES,
    add_draws,
    albumentations,
    torchvision,
)
from support.releases import COMPILED_ELASTIC, COMPILED_WARPS

GROUP = "Perspective and distortions, nearest"
torchvision(GROUP, "RandomPerspective", 0.7, 1, NEAREST, fill=1, levels=(0, 0, None))
torchvision(GROUP, "ElasticTransform", 9.0, 0.4, NEAREST, levels=(0, None, None))
albumentations(GROUP, A.Perspective, interpolation=cv2.INTER_NEAREST, strays=TIES)

GROUP = "Perspective and distortions, interpolated"
torchvision(GROUP, "RandomPerspective", levels=(1, 1, EPS))
torchvision(GROUP, "RandomPerspective", 0.3, 1, BICUBIC, fill=ORANGE, levels=(1, None, None))
torchvision(GROUP, "ElasticTransform", [20.0, 7.0], 0.7, fill=1, levels=(1, 1, EPS))
distorts = partial(albumentations, GROUP, levels=1)
distorts(A.Perspective, (0.1, 0.4), fill=90, fill_mask=7)
distorts(A.Perspective, keep_size=False, interpolation=cv2.INTER_CUBIC)
distorts(A.Perspective, fit_output=True, fill=ORANGE)
distorts(A.Perspective, keep_size=False, fit_output=True, border_mode=cv2.BORDER_REPLICATE)
distorts(A.OpticalDistortion, (-0.6, 0.9), border_mode=cv2.BORDER_REFLECT_101)
distorts(A.OpticalDistortion, 0.4, cv2.INTER_CUBIC, mode="fisheye", fill=ORANGE)
distorts(A.OpticalDistortion)
distorts(A.GridDistortion)
distorts(A.GridDistortion, 7, (-0.2, 0.6), normalized=False, border_mode=cv2.BORDER_WRAP)
distorts(A.ElasticTransform, 2.3, fill=90)
distorts(A.ElasticTransform, 9, 7, noise_distribution="uniform", border_mode=cv2.BORDER_REFLECT)

for library, t in (("v1", T), ("v2", v2)):
    add_draws(library, COORDINATES, t.RandomPerspective(0.3, 0.8, NEAREST))
    add_draws(library, COORDINATES, t.ElasticTransform([20.0, 8.0], 0.6), marks=COMPILED_ELASTIC)

warps = partial(add_draws, "albumentations", COORDINATES, marks=COMPILED_WARPS)
warps(A.Perspective((0.05, 0.25), p=1))
warps(A.OpticalDistortion((-0.3, 0.8), p=1))
warps(A.GridDistortion(3, (-0.2, 0.5), p=1))
warps(A.ElasticTransform(40, 9, p=1))
