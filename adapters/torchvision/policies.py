"""Readers of AutoAugment, RandAugment, TrivialAugmentWide and AugMix, using their own tables."""

from typing import Any

import torch

from ffcv_bridge.adapters import shapes
from ffcv_bridge.adapters.base import Reader
from ffcv_bridge.adapters.settings import decline, read_depths, read_integer, read_number
from ffcv_bridge.adapters.torchvision.settings import find_arithmetic, is_v2, read_warp_style
from ffcv_bridge.adapters.torchvision.values import adjust, solarize
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, Value
from ffcv_bridge.compiler.ir.spec import InputSpec

_QUALITIES = {
    "Brightness": "brightness",
    "Color": "saturation",
    "Contrast": "contrast",
    "Sharpness": "sharpness",
}
_WITHOUT_MAGNITUDE: dict[str, d.Reading] = {
    "AutoContrast": (d.AutoContrast(),),
    "Equalize": (d.Equalize(),),
    "Identity": (),
    "Invert": (d.Solarize(),),
}
_SIDE = 1024  # A power of two, so that dividing by it is exact.


class _AugmentationSpace:
    """A policy's augmentation space: its ops, and the magnitude bins of each."""

    def __init__(self, transform: Any, given: InputSpec, bins: object) -> None:
        self._transform = transform
        self._given = given
        self.bins = read_integer("num_magnitude_bins", bins, minimum=1)
        self._table, self._doubled = self._tabulate(_SIDE), self._tabulate(2 * _SIDE)
        self.names = list(self._table)
        # v2 and AutoAugment negate the magnitude if the draw is below 0.5, the others if above.
        self._sign = -1 if is_v2(transform) or type(transform).__name__ == "AutoAugment" else 1

    def _tabulate(self, side: int) -> dict[str, tuple[Any, bool]]:
        transform = self._transform
        if is_v2(transform):
            has_all = getattr(transform, "all_ops", True)
            table = "_AUGMENTATION_SPACE" if has_all else "_PARTIAL_AUGMENTATION_SPACE"
            space = getattr(transform, table).items()
            return {name: (make(self.bins, side, side), signed) for name, (make, signed) in space}
        if type(transform).__name__ == "TrivialAugmentWide":
            return transform._augmentation_space(self.bins)
        return transform._augmentation_space(self.bins, (side, side))

    def describe(self, name: str, bins: Any) -> d.Reading:
        """Describe one op, with its magnitude drawn uniformly from `bins`."""
        if name in _WITHOUT_MAGNITUDE:
            return _WITHOUT_MAGNITUDE[name]
        if name not in self._table or not all(magnitude in range(self.bins) for magnitude in bins):
            raise decline(name, bins)
        magnitudes, is_signed = self._table[name]
        magnitude = e.pick([float(magnitudes[int(magnitude)]) for magnitude in bins])
        if not magnitudes.equal(self._doubled[name][0]):
            # The epsilon keeps a whole number of pixels from being truncated to one less.
            magnitude = magnitude / _SIDE * (HEIGHT if name.endswith("Y") else WIDTH) + 1e-4
        return (self._describe(name, e.signed(self._sign * magnitude) if is_signed else magnitude),)

    def _describe(self, name: str, magnitude: Value) -> d.Description:
        transform = self._transform
        given = self._given
        if name in _QUALITIES:
            return adjust(_QUALITIES[name], 1 + magnitude, find_arithmetic(transform, given))
        if name == "Posterize":
            return d.Posterize(magnitude)
        if name == "Solarize":
            return solarize(
                magnitude * (255 if is_v2(transform) and not given.is_float else 1), given
            )
        maps: dict[str, dict[str, Any]] = {
            "Rotate": {"inverse": shapes.invert_rotation(magnitude)},
            "ShearX": {"inverse": (1, magnitude, 0, 1), "center": (0, 0)},
            "ShearY": {"inverse": (1, 0, magnitude, 1), "center": (0, 0)},
            "TranslateX": {"shift": (e.trunc(magnitude), 0)},
            "TranslateY": {"shift": (0, e.trunc(magnitude))},
        }
        if name not in maps:
            raise decline("op", name)
        return shapes.warp(**maps[name], **read_warp_style(transform, given))


def _read_auto_augment(transform: Any, given: InputSpec) -> d.Reading:
    space = _AugmentationSpace(transform, given, 10)

    def describe(policy: Any) -> d.Reading:
        steps = [(read_number("p", p), space.describe(name, [bin])) for name, p, bin in policy]
        return tuple(
            description for p, reading in steps for description in d.sometimes(p, *reading)
        )

    policies = transform._policies if is_v2(transform) else transform.policies
    return (d.Choice.evenly(map(describe, policies)),)


def _read_rand_augment(transform: Any, given: InputSpec) -> d.Reading:
    space = _AugmentationSpace(transform, given, transform.num_magnitude_bins)
    options = [space.describe(name, [transform.magnitude]) for name in space.names]
    return (d.Choice.evenly(options, count=read_integer("num_ops", transform.num_ops, minimum=0)),)


def _read_trivial_augment(transform: Any, given: InputSpec) -> d.Reading:
    space = _AugmentationSpace(transform, given, transform.num_magnitude_bins)
    return (d.Choice.evenly(space.describe(name, range(space.bins)) for name in space.names),)


def _read_aug_mix(transform: Any, given: InputSpec) -> d.Reading:
    # Its ops get a plain tensor, whatever it was given.
    given = given._replace(kind="tensor", tensor_class=torch.Tensor)
    space = _AugmentationSpace(transform, given, transform._PARAMETER_MAX)
    bins = range(read_integer("severity", transform.severity, minimum=1))
    ops = tuple(space.describe(name, bins) for name in space.names)
    width = read_integer("mixture_width", transform.mixture_width, minimum=1)
    depths = read_depths("chain_depth", transform.chain_depth)
    alpha = read_number("alpha", transform.alpha, minimum=1e-3)
    return (d.BlendChains(ops, width, depths, alpha, "once"),)


READERS: dict[str, Reader] = {
    "AugMix": _read_aug_mix,
    "AutoAugment": _read_auto_augment,
    "RandAugment": _read_rand_augment,
    "TrivialAugmentWide": _read_trivial_augment,
}
