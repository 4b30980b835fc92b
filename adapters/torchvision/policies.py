"""Readers of AutoAugment, RandAugment, TrivialAugmentWide and AugMix, using their own tables."""

from collections.abc import Sequence

import torch

from ffcv_bridge.adapters import shapes
from ffcv_bridge.adapters.colours import ENHANCERS, adjust
from ffcv_bridge.adapters.settings import Reader, Setting, Settings
from ffcv_bridge.adapters.torchvision.settings import is_v2, read_arithmetic, read_sampling
from ffcv_bridge.adapters.torchvision.values import solarize
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, Value
from ffcv_bridge.compiler.ir.spec import InputSpec

_WITHOUT_MAGNITUDE: dict[str, d.Reading] = {
    "AutoContrast": (d.AutoContrast(),),
    "Equalize": (d.Equalize(),),
    "Identity": (),
    "Invert": (d.Solarize(),),
}
_SIDE = 1024  # A power of two, so that dividing by it is exact.


class _AugmentationSpace:
    """A policy's augmentation space: its ops, and the magnitude bins of each."""

    def __init__(self, settings: Settings, given: InputSpec, bins: int) -> None:
        self._settings = settings
        self._given = given
        self._is_v2 = is_v2(settings.transform)
        self.bins = bins
        self._table = self._tabulate(_SIDE)
        self._doubled = self._tabulate(2 * _SIDE)  # Shows which magnitudes depend on the size.
        self.names = list(self._table)
        # v2 and AutoAugment negate the magnitude if the draw is below 0.5, the others if above.
        self._sign = -1 if self._is_v2 or settings.class_name == "AutoAugment" else 1

    def _tabulate(self, side: int) -> dict[str, tuple[torch.Tensor, bool]]:
        """Return each op's magnitudes on a square image, and whether they are signed."""
        transform = self._settings.transform
        if self._is_v2:
            has_all = getattr(transform, "all_ops", True)
            table = "_AUGMENTATION_SPACE" if has_all else "_PARTIAL_AUGMENTATION_SPACE"
            space = getattr(transform, table).items()
            return {name: (make(self.bins, side, side), signed) for name, (make, signed) in space}
        if self._settings.class_name == "TrivialAugmentWide":
            return transform._augmentation_space(self.bins)
        return transform._augmentation_space(self.bins, (side, side))

    def describe(self, name: str, bins: Sequence[int]) -> d.Reading:
        """Describe one op, with its magnitude drawn uniformly from `bins`."""
        if name in _WITHOUT_MAGNITUDE:
            return _WITHOUT_MAGNITUDE[name]
        if name not in self._table or not all(bin in range(self.bins) for bin in bins):
            raise Setting(name, bins).decline()
        magnitudes, is_signed = self._table[name]
        magnitude = e.pick([float(magnitudes[int(bin)]) for bin in bins])
        if not magnitudes.equal(self._doubled[name][0]):
            # The epsilon keeps a whole number of pixels from being truncated to one less.
            magnitude = magnitude / _SIDE * (HEIGHT if name.endswith("Y") else WIDTH) + 1e-4
        return (self._describe(name, e.signed(self._sign * magnitude) if is_signed else magnitude),)

    def _describe(self, name: str, magnitude: Value) -> d.Description:
        given = self._given
        if name in ENHANCERS:
            return adjust(ENHANCERS[name], 1 + magnitude, read_arithmetic(self._settings, given))
        if name == "Posterize":
            return d.Posterize(magnitude)
        if name == "Solarize":
            return solarize(magnitude * (255 if self._is_v2 and not given.is_float else 1), given)
        amount = e.trunc(magnitude) if name.startswith("Translate") else magnitude
        return shapes.warp_as_op(name, amount, read_sampling(self._settings, given))


def _read_auto_augment(settings: Settings, given: InputSpec) -> d.Reading:
    space = _AugmentationSpace(settings, given, 10)

    def describe(policy: Sequence[tuple[str, float, int]]) -> d.Reading:
        reading: d.Reading = ()
        for name, probability, bin in policy:
            reading += d.sometimes(Setting("p", probability).number(), *space.describe(name, [bin]))
        return reading

    policies = settings._policies if is_v2(settings.transform) else settings.policies
    return (d.Choice.evenly(map(describe, policies.value)),)


def _read_rand_augment(settings: Settings, given: InputSpec) -> d.Reading:
    space = _AugmentationSpace(settings, given, settings.num_magnitude_bins.integer(low=1))
    options = [space.describe(name, [settings.magnitude.value]) for name in space.names]
    return (d.Choice.evenly(options, count=settings.num_ops.integer(low=0)),)


def _read_trivial_augment(settings: Settings, given: InputSpec) -> d.Reading:
    space = _AugmentationSpace(settings, given, settings.num_magnitude_bins.integer(low=1))
    return (d.Choice.evenly(space.describe(name, range(space.bins)) for name in space.names),)


def read_depths(depth: Setting) -> tuple[int, int]:
    """Read the range of an AugMix chain's length. Unless the setting is positive, it is 1 to 3."""
    length = depth.integer()
    return (length, length) if length > 0 else (1, 3)


def _read_aug_mix(settings: Settings, given: InputSpec) -> d.Reading:
    # Its ops get a plain tensor, whatever it was given.
    given = given._replace(kind="tensor", tensor_class=torch.Tensor)
    space = _AugmentationSpace(settings, given, settings._PARAMETER_MAX.integer(low=1))
    bins = range(settings.severity.integer(low=1))
    ops = tuple(space.describe(name, bins) for name in space.names)
    width = settings.mixture_width.integer(low=1)
    depths = read_depths(settings.chain_depth)
    alpha = settings.alpha.number(low=1e-3)
    return (d.BlendChains(ops, width, depths, alpha, "once"),)


READERS: dict[str, Reader] = {
    "AugMix": _read_aug_mix,
    "AutoAugment": _read_auto_augment,
    "RandAugment": _read_rand_augment,
    "TrivialAugmentWide": _read_trivial_augment,
}
