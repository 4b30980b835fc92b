"""The adapter interface, through which the planner recognises, calls and describes transforms."""

import functools
import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from typing import Any, ClassVar

import torch

from ffcv_bridge.adapters.settings import Reader, Settings
from ffcv_bridge.compiler.ir.batch_mixes import MixerReading
from ffcv_bridge.compiler.ir.descriptions import Choice, Declined, Reading
from ffcv_bridge.compiler.ir.roles import EVERYTHING, Role, Targets
from ffcv_bridge.compiler.ir.samples import Kind
from ffcv_bridge.compiler.ir.spec import InputSpec
from ffcv_bridge.utils.caching import cache_by_class

# The exceptions that our use of a library's internals may raise if a release has changed them.
UNEXPECTED_RELEASE = (AttributeError, LookupError, TypeError, ValueError)
NO_KERNEL = "there is no kernel for it"
ALTERED = "it is subclassed, hooked or altered, so its behaviour is unknown"


class Recogniser:
    """Tells a library's transforms from all others."""

    package: ClassVar[str] = ""
    distribution: ClassVar[str] = ""  # Its name on PyPI, if another library has the same package.

    def owns(self, transform: object) -> bool:
        """Whether `transform` is a function of `package`, or an instance of one of its classes."""
        while isinstance(transform, functools.partial):
            transform = transform.func
        if inspect.isfunction(transform):
            return f"{transform.__module__}.".startswith(f"{self.package}.")
        return _descends_from(type(transform), self.package)

    def is_own_class(self, transform: object, name: str | None = None) -> bool:
        """Whether the package defines the transform's class, and calls it `name` if given one."""
        cls = type(transform)
        return name in (None, cls.__name__) and cls.__module__.startswith(f"{self.package}.")

    def name_class(self, transform: object) -> str | None:
        """The transform's class name, or None if it may behave unlike the library's class."""
        return None


class CallingConvention:
    """What a library's transforms accept, and how to call and seed them. Infer relies on this."""

    wants_unit_range: ClassVar[bool] = False  # Whether uint8 images must be scaled to 0..1.
    stores_parameters: ClassVar[bool] = False  # Whether each call mutates the transform.
    drawing_modules: ClassVar[tuple[str, ...]] = ()  # Modules that use `random` or `np.random`.
    mixes_in_pairs: ClassVar[bool] = False  # Whether its batch mixers need an even batch size.

    def list_kinds(self, transform: object) -> tuple[Kind, ...] | None:
        """The sample kinds that the transform accepts, best first, or None if unknown."""
        return None

    def ignores(self, transform: object, kind: Kind | None) -> bool:
        """Whether the transform silently returns a sample of this kind unchanged."""
        return False

    def mixes_samples(self, transform: object) -> bool:
        """Whether the transform needs a batch, and would silently do nothing to one sample."""
        return False

    def mixes_labels(self, transform: object) -> bool:
        """Whether the transform must be called with a batch and its labels."""
        return False

    def misreads(self, transform: object, pil_mode: str | None) -> bool:
        """Whether the transform would silently corrupt a PIL image of this mode."""
        return False

    def check_roles(self, transform: object, roles: Set[Role]) -> None:
        """Raise `Declined` unless the transform takes these roles. User code is assumed to."""
        if self.list_kinds(transform) is not None:
            raise Declined("it takes only an image. Use albumentations or torchvision v2")

    def check_mixing(self, transform: object, labels: torch.Tensor) -> None:
        """Raise `TypeError` if this batch mixer cannot correctly mix such labels."""

    def merge_generators(self, transform: object) -> None:
        """Let a composition's children draw from its generators, if no code could tell."""

    def set_generators(self, transform: object, python: object, numpy: object) -> None:
        """Replace the RNGs that the library stores on a transform. Pass only our own copy."""

    def draws_from_torch_alone(self, transform: object) -> bool:
        """If True, seeding the other RNGs is skipped, which is measurable on small images."""
        return False

    def call(self, transform: Any, sample: object) -> Any:
        return transform(sample)


class Describer(Recogniser):
    """Takes a library's compositions apart, and reads its transforms as descriptions."""

    readers: ClassVar[Mapping[str, Reader]] = {}  # Keyed by the transform's class name.
    containers: ClassVar[tuple[str, ...]] = ()  # The classes that `split` and `choose` handle.

    def split(self, transform: object) -> Sequence[Any] | None:
        """The transform's children, if all it does is call them in sequence."""
        return None

    def choose(self, transform: object) -> Choice | None:
        """The random choice among its children, if all the transform does is call those chosen."""
        return None

    def read(self, transform: object, given: InputSpec) -> Reading:
        """Return the reading of a transform that has no children, or raise `Declined`."""
        name = self.name_class(transform)
        if (reader := self.readers.get(name or "")) is None:
            is_altered = name is None and inherits(transform, *self.readers, *self.containers)
            raise Declined(ALTERED if is_altered else NO_KERNEL)
        try:
            return reader(Settings(transform), given)
        except UNEXPECTED_RELEASE as error:
            raise Declined(f"its settings are not as expected ({error})") from None

    def read_mixer(self, transform: object) -> MixerReading:
        """Return the reading of a batch mixer, or raise `Declined`."""
        raise Declined(NO_KERNEL)

    def read_statistics(self, transform: object) -> tuple[object, object] | None:
        """The mean and standard deviation that the transform uses, if it is a normalisation."""
        return None

    def list_changed(self, transform: object) -> frozenset[Role]:
        """The roles that a transform without children may change or depend on."""
        return EVERYTHING


class Adapter(CallingConvention, Describer):
    """Base adapter. Its defaults treat a transform as an opaque callable."""


class JointAdapter(Adapter, ABC):
    """Adapter for a library whose transforms also take masks, boxes and keypoints."""

    mask_kind: ClassVar[Kind]  # The kind of value that the library takes as a mask.

    def find_image_class(self) -> type[torch.Tensor]:
        """The tensor subclass that marks a tensor as an image."""
        return torch.Tensor

    def find_owner(self, transform: object, field: str, given: Targets) -> Role:
        """Whether the labels in `field` belong to the boxes or to the keypoints."""
        return "boxes" if "boxes" in given.points else "keypoints"

    @abstractmethod
    def call_jointly(self, transform: object, given: Targets) -> Targets: ...


class CompiledTransform:
    """The base class of `compile`'s result, as planning sees it."""

    _transform: Any

    @property
    def __wrapped__(self) -> Any:
        return self._transform


def unwrap_compiled(transform: object) -> object:
    return transform.__wrapped__ if isinstance(transform, CompiledTransform) else transform


@cache_by_class
def _descends_from(cls: type, package: str) -> bool:
    return any(f"{base.__module__}.".startswith(f"{package}.") for base in cls.__mro__)


def inherits(transform: object, *names: str) -> bool:
    """Whether the transform's class, or one of its bases, has one of these names."""
    return any(cls.__name__ in names for cls in type(transform).__mro__)


def copy_with(transform: object, **settings: object) -> Any:
    """Return a shallow copy with other settings. `copy.copy` would reseed a Compose's children."""
    changed = object.__new__(type(transform))
    vars(changed).update(vars(transform), **settings)
    return changed


def name_exact_class(transform: object, module: str) -> str | None:
    """Return the transform's class name if `module` exports exactly that class.

    Returns None for a subclass, a hook or a method replaced on the instance: any may alter it.
    """
    cls = type(transform)
    if getattr(sys.modules.get(module), cls.__name__, None) is not cls:
        return None
    for name, value in vars(transform).items():
        is_hooked = name in ("_forward_hooks", "_forward_pre_hooks") and value
        if is_hooked or (callable(value) and callable(getattr(cls, name, None))):
            return None
    return cls.__name__


def name_transform(transform: object) -> str:
    if not inspect.isroutine(transform):
        transform = getattr(transform, "__dict__", {}).get("__wrapped__", transform)
    while isinstance(transform, functools.partial):
        transform = transform.func
    is_named = inspect.isroutine(transform) or inspect.isclass(transform)
    return transform.__name__ if is_named else type(transform).__name__
