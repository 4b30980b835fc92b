"""Cases for changes to tone and colour."""

import albumentations as A

from support.catalogue.cases import EPS, ROUNDED, albumentations, torchvision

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
