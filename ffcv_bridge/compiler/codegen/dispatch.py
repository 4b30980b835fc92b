"""Lowers a reading, by looking each description up in the table of lowerings."""

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from ffcv_bridge.compiler import kernels
from ffcv_bridge.compiler.codegen.image_state import Code, ImageState
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.lowering import LOWERINGS, Lowering
from ffcv_bridge.compiler.kernels.vm.expressions import set_parameters
from ffcv_bridge.utils.hashing import hash_name


@dataclass(frozen=True)
class Scope:
    salt: int  # Seeds the description's draws, so its derivation must never change.
    first_pick: int = 0  # The first entry of `frame.picks` that no enclosing choice uses.

    def enter(self, number: int) -> "Scope":
        """Return the scope of the nested description, turn or branch with that number."""
        return Scope(hash_name(self.salt, number), self.first_pick)


def lower_reading(reading: d.Reading, image: ImageState, scope: Scope) -> Code:
    """Lower each description in turn. Raises `Declined` if one has no kernel for this image."""
    instructions = []
    for number, description in enumerate(reading):
        more, image = lower(description, image, scope.enter(number))
        instructions += more
    return instructions, image


def lower(description: d.Description, image: ImageState, scope: Scope) -> Code:
    lowering = _load_table().get(type(description))
    channels = image.pixels.channels
    if lowering is None:
        raise d.Declined(f"there is no kernel for {type(description).__name__}")
    if lowering.channels is not None and channels not in lowering.channels:
        raise d.Declined(f"there is no kernel for it on images with {channels} channels")
    if lowering.is_lazy:
        instructions, after = lowering.rule(description, image, scope)
    else:
        instructions, after = image.materialize()
        if own := lowering.rule(description, after.pixels, scope.salt):
            parameters = description.parameters
            instructions += [set_parameters(scope.salt, parameters), *own] if parameters else own
    if isinstance(description, d.Branching):
        return instructions, after
    pixels = after.pixels._replace(channels=description.count_channels(channels))
    return instructions, replace(after, pixels=pixels, size=description.find_size(image.size))


@cache
def _load_table() -> Mapping[type[d.Description], Lowering]:
    """Import every module that may register a lowering, so that none has to be listed."""
    for package in (kernels, importlib.import_module(__package__)):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    return LOWERINGS
