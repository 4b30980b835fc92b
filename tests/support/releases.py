"""Lets a test depend on the installed release of a library, as `make test-oldest` needs."""

import importlib

import albumentations as A
import pytest
from packaging.version import Version
from torchvision.transforms import v2


def is_older(module, release):
    return Version(importlib.import_module(module).__version__) < Version(release)


def needs(module, release, feature):
    """Return a mark that skips a test on releases that lack the feature."""
    return pytest.mark.skipif(
        is_older(module, release), reason=f"{module} has {feature} from release {release} on"
    )


def list_parameters(cases, marks):
    """Return a parameter for each named case, with the marks that `marks` has under its name."""
    return [pytest.param(case, id=name, marks=marks.get(name, ())) for name, case in cases.items()]


IS_ALBUMENTATIONSX = not is_older("albumentations", "2.0.9")  # The original ended at 2.0.8.
KEYPOINTS_IN_V2 = needs("torchvision", "0.23", "keypoints")
LAZY_TENSORS = needs("torch", "2.4", "tensors that can hide their memory")
# Earlier releases compute other pixels than the kernels, so these run in the library there.
COMPILED_WARPS = needs("cv2", "5", "warps that do not round positions to 1/32 pixel")
COMPILED_BLUR_AND_HSV = needs("albumentations", "2.0.5", "the blur and HSV shift that are compiled")
COMPILED_HISTOGRAMS = needs("albumentations", "2.0.8", "the histogram curves that are compiled")
COMPILED_SCALE = needs("albumentations", "2.0.8", "the RandomScale that is compiled")
COMPILED_ELASTIC = needs("torchvision", "0.29", "the ElasticTransform that is compiled")
COMPILED_DISTORTIONS = needs("albumentations", "2.0.8", "the distortions that are compiled")
COMPILED_MOTION_BLUR = needs("albumentations", "2.0.8", "the motion blur that is compiled")
MIXED_VECTORS = needs("torchvision", "0.19", "mixers that take label vectors")
OBLONG_AUG_MIX = needs("timm", "1.0.32", "an AugMix for images that are not square")
UNFORCED_SOME_OF = needs("albumentations", "2.0.6", "a SomeOf that does not force its children")
# Classes that have readers, but that the installed release lacks.
MISSING_CLASSES = {
    name
    for module, name in ((v2, "GaussianNoise"), (A, "SquareSymmetry"))
    if not hasattr(module, name)
}
