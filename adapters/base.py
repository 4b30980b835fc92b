"""The questions that the planner asks about a transform."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, ClassVar

import torch

from ffcv_bridge.ir.descriptions import Choice, Declined, Reading
from ffcv_bridge.ir.roles import EVERYTHING, Role, Targets
from ffcv_bridge.ir.samples import Kind
from ffcv_bridge.ir.spec import InputSpec

# What our use of a library's internals raises in a release where they have changed.
UNEXPECTED_RELEASE = (AttributeError, LookupError, TypeError, ValueError)


Reader = Callable[[Any, InputSpec], Reading]


class Adapter:
    """Answers for a callable of unknown origin. A library's adapter overrides what it knows."""

    package: ClassVar[str] = ""
    wants_unit_range: ClassVar[bool] = False  # Whether uint8 images must be scaled to 0..1.
    stores_parameters: ClassVar[bool] = False  # Whether each call changes the transform.
    readers: ClassVar[Mapping[str, Reader]] = {}  # By the name of the class.
    containers: ClassVar[tuple[str, ...]] = ()  # The classes that `split` and `choose` know.
    drawing_modules: ClassVar[tuple[str, ...]] = ()  # Those that use `random` or `np.random`.
    mask_kind: ClassVar[Kind | None] = None  # What it takes a mask as, if it has `call_jointly`.
    mixes_in_pairs: ClassVar[bool] = False  # Whether its mixers need a batch of even size.

    def owns(self, transform: Any) -> bool:
        """Whether `transform` is a function of `package`, or has a class of it as an ancestor."""
        while isinstance(transform, functools.partial):
            transform = transform.func
        if inspect.isfunction(transform):
            return f"{transform.__module__}.".startswith(f"{self.package}.")
        cls: Any = type(transform)
        return _descends_from(cls, self.package)

    def is_own_class(self, transform: Any, name: str) -> bool:
        """Whether its class is the package's of that name, and not just one of the user's."""
        cls = type(transform)
        return cls.__name__ == name and cls.__module__.startswith(f"{self.package}.")

    def name_class(self, transform: Any) -> str | None:
        """The name of its class, if it is sure to behave as the library's class of that name."""
        return None

    def list_kinds(self, transform: Any) -> tuple[Kind, ...] | None:
        """The kinds of sample that it is known to take, best first, or None for no knowledge."""
        return None

    def ignores(self, transform: Any, kind: Kind | None) -> bool:
        """Whether it silently returns a sample of this kind untouched."""
        return False

    def mixes_samples(self, transform: Any) -> bool:
        """Whether it would silently do nothing to a sample that it gets alone."""
        return False

    def mixes_labels(self, transform: Any) -> bool:
        """Whether it must be called with a batch and its labels."""
        return False

    def misreads(self, transform: Any, pil_mode: str | None) -> bool:
        """Whether it would silently garble a PIL image of this mode."""
        return False

    def split(self, transform: Any) -> Sequence[Any] | None:
        """Its members, if calling them in turn is all that it does."""
        return None

    def choose(self, transform: Any) -> Choice | None:
        """The draw among its members, if calling those that it draws is all that it does."""
        return None

    def set_generators(self, transform: Any, python: Any, numpy: Any) -> None:
        """Replace the random generators that the library keeps on our copy of a transform."""

    def draws_from_torch_alone(self, transform: Any) -> bool:
        """If so, the other generators are not seeded for it, which shows on small images."""
        return False

    def call(self, transform: Any, sample: Any) -> Any:
        return transform(sample)

    def read(self, transform: Any, given: InputSpec) -> Reading:
        """Say exactly what a transform that has no members does, or raise `Declined`."""
        reader = self.readers.get(self.name_class(transform) or "")
        if reader is None:
            known = {*self.readers, *self.containers}
            if any(cls.__name__ in known for cls in type(transform).__mro__):
                raise Declined("it is subclassed, hooked or altered, so it may do anything")
            raise Declined("there is no kernel for it")
        try:
            return reader(transform, given)
        except UNEXPECTED_RELEASE as error:
            raise Declined(f"its settings are not as expected ({error})") from None

    def read_statistics(self, transform: Any) -> tuple[Any, Any] | None:
        """The mean and standard deviation that it removes, if it is a normalisation."""
        return None

    # The rest are for a `Joint`.

    def check_roles(self, transform: Any, roles: Set[Role]) -> None:
        """Raise `Declined` unless it can take these together. The user's own code is trusted."""
        if self.list_kinds(transform) is not None:
            raise Declined("it takes an image alone. Use albumentations or torchvision v2")

    def check_mixing(self, transform: Any, labels: torch.Tensor) -> None:
        """Raise `TypeError` if a mixer would make nonsense of such a batch."""

    def list_changed(self, transform: Any) -> frozenset[Role]:
        """All that a transform without members may change, or look at."""
        return EVERYTHING

    def split_with_points(self, transform: Any) -> Sequence[Any] | None:
        """As `split`, for a composition that may also look after boxes and keypoints."""
        return self.split(transform)

    def find_image_class(self) -> type[torch.Tensor]:
        """The class that marks a tensor as an image."""
        return torch.Tensor

    def call_jointly(self, transform: Any, given: Targets) -> Targets:
        raise NotImplementedError


@functools.lru_cache(maxsize=1024)
def _descends_from(cls: type, package: str) -> bool:
    return any(f"{each.__module__}.".startswith(f"{package}.") for each in cls.__mro__)


def copy_with(transform: Any, **settings: Any) -> Any:
    """Return a shallow copy with other settings. `copy.copy` would reseed a Compose's members."""
    changed = object.__new__(type(transform))
    vars(changed).update(vars(transform), **settings)
    return changed


def name_exact_class(transform: Any, module: str) -> str | None:
    """Return the name of the transform's class if that very class is one that `module` exports.

    A subclass, a hook or a method replaced on the instance may do anything, so gives None.
    """
    cls = type(transform)
    if getattr(sys.modules.get(module), cls.__name__, None) is not cls:
        return None
    for name, value in vars(transform).items():
        is_hooked = name in ("_forward_hooks", "_forward_pre_hooks") and value
        if is_hooked or (callable(value) and callable(getattr(cls, name, None))):
            return None
    return cls.__name__


def name_transform(transform: Any) -> str:
    if not inspect.isroutine(transform):
        transform = getattr(transform, "__dict__", {}).get("__wrapped__", transform)
    while isinstance(transform, functools.partial):
        transform = transform.func
    is_named = inspect.isroutine(transform) or inspect.isclass(transform)
    return transform.__name__ if is_named else type(transform).__name__
