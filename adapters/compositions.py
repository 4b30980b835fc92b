"""Inspects the children of compositions, such as `Compose` and `OneOf`."""

from typing import Any

from ffcv_bridge.adapters.base import UNEXPECTED_RELEASE
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.compiler.ir.descriptions import Choice, Declined
from ffcv_bridge.compiler.ir.roles import Role


def find_choice(transform: object) -> Choice | None:
    """The transform's choice among its children, if that is its only draw and is valid."""
    try:
        choice = find_adapter(transform).choose(transform)
    except (Declined, *UNEXPECTED_RELEASE):
        return None
    if choice is None or len(choice.weights) != len(choice.options):
        return None
    possible = sum(weight > 0 for weight in choice.weights)
    return choice if possible >= (1 if choice.replace else max(choice.count, 1)) else None


def list_children(transform: object) -> list[Any]:
    choice = find_choice(transform)
    groups = choice.options if choice else [find_adapter(transform).split(transform) or ()]
    return [child for group in groups for child in group]


def list_changed(transform: object) -> frozenset[Role]:
    """The roles that `transform`, or anything inside it, may change."""
    if children := list_children(transform):
        return frozenset().union(*map(list_changed, children))
    return find_adapter(transform).list_changed(transform)
