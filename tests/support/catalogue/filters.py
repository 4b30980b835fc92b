"""Cases for filters, noise and erasing."""

import albumentations as A
from timm.data.random_erasing import RandomErasing

from support.catalogue.cases import EPS, ORANGE, ROUNDED, albumentations, in_timm, torchvision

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
