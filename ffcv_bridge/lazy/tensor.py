"""A tensor that holds nodes instead of storage, and turns into a real one when it must.

A few operations are recorded: see `tensor_calls.py`. Any other makes it real for good, along with
all tensors that are views of the same memory, so that later changes in place reach each of them.
"""

import math
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map

from ffcv_bridge.compiler.ir.samples import Deferred, Lazy, allocate_private, name_dtype
from ffcv_bridge.lazy.mimicry import Mimic, set_class
from ffcv_bridge.lazy.nodes import KERNEL_DTYPES, MAX_CHANNELS, Node
from ffcv_bridge.lazy.recording import note_forcing
from ffcv_bridge.lazy.scope import scope

View = Callable[[torch.Tensor], torch.Tensor]
# Each takes the function and its arguments. It returns the result, or None to make the pixels.
RECORDERS: dict[Any, Callable[..., Any]] = {}

_make_wrapper = torch.Tensor._make_wrapper_subclass
_forbid_pointer: Any = getattr(torch._C, "_set_throw_on_mutable_data_ptr", None)


class Pixels(NamedTuple):
    """The values of a lazy tensor, and how the library would lay them out."""

    nodes: tuple[Node, ...]  # They have one size, dtype and number of channels.
    is_batch: bool = False  # Whether the tensor has an axis for the nodes, before CHW.
    is_interleaved: bool = False  # Whether its memory is in HWC order.
    is_cropped: bool = False  # Whether it is a view with gaps between its rows.
    axes: tuple[int, ...] | None = None  # A permutation of (N)CHW.

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.nodes[0]
        shape: tuple[int, ...] = first.spec.channels, *first.size
        shape = (len(self.nodes), *shape) if self.is_batch else shape
        return shape if self.axes is None else tuple(shape[axis] for axis in self.axes)

    def evaluate(self) -> torch.Tensor:
        first = self.nodes[0]
        channels = first.spec.channels
        shape = (*first.size, channels) if self.is_interleaved else (channels, *first.size)
        fetch = scope.fetch
        is_in_batch = fetch and (fetch.is_collated or len(self.nodes) > 1)
        allocate = fetch.allocate if fetch and is_in_batch else allocate_private
        tensor, address = allocate((len(self.nodes),) * self.is_batch + shape, first.dtype)
        _Stack(self.nodes).write(address, self.is_interleaved)
        tensor = tensor.movedim(-1, -3) if self.is_interleaved else tensor
        return tensor if self.axes is None else tensor.permute(self.axes)


class _Stack(Deferred):
    def __init__(self, nodes: tuple[Node, ...]) -> None:
        self._nodes = nodes

    @property
    def is_light(self) -> bool:
        return all(node.is_light for node in self._nodes)

    def describe_memory(self) -> tuple[tuple[int, ...], Any]:
        shape, dtype = self._nodes[0].describe_memory()
        return (len(self._nodes), *shape), dtype

    def write(self, address: int, interleaved: bool) -> None:
        shape, dtype = self._nodes[0].describe_memory()
        for number, node in enumerate(self._nodes):
            node.write(address + number * math.prod(shape) * dtype.itemsize, interleaved)

    def evaluate(self) -> torch.Tensor:
        return Pixels(self._nodes, is_batch=True).evaluate()


class _Storage(NamedTuple):
    """Stands for the memory that a tensor and its views would share."""

    pixels: Pixels
    members: list["weakref.ref[LazyTensor]"]


class _TensorMimic(Mimic, type(torch.Tensor)):  # type: ignore[misc]
    pass


class LazyTensor(Lazy):
    """The methods of the classes that `find_lazy_class` derives from torch's."""

    is_allowed = _forbid_pointer is not None  # In an old torch, native code could read its memory.
    mimicked: type[torch.Tensor]
    _lazy_pixels: Pixels | None = None  # None once the values are real.
    _lazy_real: torch.Tensor | None = None
    _lazy_storage: _Storage | None = None  # None until it has a view, or is one.
    _lazy_views: tuple[View, ...] = ()  # What leads from the storage's pixels to this tensor.

    @property
    def shape(self) -> torch.Size:
        with torch._C.DisableTorchFunctionSubclass():
            return torch.Tensor.shape.__get__(self)  # type: ignore[attr-defined]

    @property
    def dtype(self) -> torch.dtype:
        with torch._C.DisableTorchFunctionSubclass():
            return torch.Tensor.dtype.__get__(self)  # type: ignore[attr-defined]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return self.shape.numel()

    def as_subclass(self, cls: Any) -> torch.Tensor:
        cls = getattr(cls, "mimicked", cls)
        if self._lazy_pixels is None or not is_image_class(cls):
            return self._materialize("as_subclass").as_subclass(cls)
        return make_view(self, self._lazy_pixels, None, cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._materialize("pickling").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._materialize("deepcopy").__deepcopy__(memo)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kw: Any = None) -> Any:
        kw = kw or {}
        recorder = RECORDERS.get(function)
        if recorder and (result := recorder(function, *args, **kw)) is not None:
            return result
        name = getattr(function, "__name__", type(function).__name__)
        _materialize_all((args, kw), getattr(getattr(function, "__self__", 0), "__name__", name))
        return function(*args, **kw)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kw: Any = None) -> Any:
        """Native code has got the tensor, and still holds it. So it can only forward its calls."""

        def find_real(value: Any) -> Any:
            return value._find_real(str(function)) if isinstance(value, LazyTensor) else value

        return function(*tree_map(find_real, args), **tree_map(find_real, kw or {}))

    def _defer(self) -> Deferred | None:
        if (pixels := self._lazy_pixels) is None or pixels.axes is not None:
            return None
        return _Stack(pixels.nodes) if pixels.is_batch else pixels.nodes[0]

    def _materialize(self, cause: str | None = None) -> Any:
        members = self._list_members()
        self._find_real(cause)
        for member in members:
            real = member._find_real(cause)
            torch._C._swap_tensor_impl(member, real)
            for name in [name for name in vars(member) if name.startswith("_lazy_")]:
                delattr(member, name)
            set_class(member, member.mimicked)
            if real.requires_grad:  # `torch.asarray` has set that on the lazy tensor itself.
                member.requires_grad = True
        return self

    def _find_real(self, cause: str | None) -> torch.Tensor:
        if (pixels := self._lazy_pixels) is not None:
            if cause:
                note_forcing(cause, pixels.nodes[0])
            members = self._list_members()
            # Code that goes on with a crop can tell from its strides whether it was copied.
            is_view = len(members) > 1 or (cause and pixels.is_cropped)
            storage = self._lazy_storage if is_view else None
            base = self._evaluate(storage.pixels if storage else pixels)
            for member in members:
                real = base
                for view in member._lazy_views if storage else ():
                    real = view(real)
                member._lazy_real = real.detach() if storage else real
                member._lazy_pixels = None
        if self._lazy_real is None:  # Code has given this class to a real tensor.
            with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
                self._lazy_real = torch.Tensor.detach(self)  # type: ignore[arg-type]
        return self._lazy_real

    def _evaluate(self, pixels: Pixels) -> torch.Tensor:
        """The result is an inference tensor only if this one was made in that mode."""
        with torch._C.DisableTorchFunctionSubclass():
            is_inference = torch.Tensor.is_inference(self)  # type: ignore[arg-type]
        if is_inference == torch.is_inference_mode_enabled():
            return pixels.evaluate()
        with torch.inference_mode(is_inference):
            return pixels.evaluate()

    def _list_members(self) -> list[Any]:
        """Return the lazy tensors that still exist of those that share its memory."""
        if self._lazy_storage is None:
            return [self]
        members = (member() for member in self._lazy_storage.members)
        return [member for member in members if isinstance(member, LazyTensor)]

    def _replace_pixels(self, pixels: Pixels) -> bool:
        """Change it in place, unless another tensor would have to see that."""
        if len(self._list_members()) > 1:
            return False
        self._lazy_pixels = pixels
        self._lazy_storage = None
        self._lazy_views = ()
        return True


def _materialize_all(value: Any, cause: str) -> None:
    if isinstance(value, LazyTensor):
        value._materialize(cause)
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            _materialize_all(part, cause)


@cache
def _watch_data_assignments() -> torch.library.Library:
    """`other.data = lazy` asks no Python hook before it takes the storage, but calls this operator.

    The dispatch key is one that only tensors with a `__torch_dispatch__` have.
    """
    name = "_has_compatible_shallow_copy_type"

    def give_storage(other: torch.Tensor, source: Any) -> bool:
        if isinstance(source, LazyTensor):
            real = source._find_real("Tensor.data")
            with torch._C.DisableTorchFunctionSubclass():
                source.data = real  # type: ignore[attr-defined]
        return getattr(torch.ops.aten, name).default.decompose(other, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(name, give_storage, "PythonTLSSnapshot")
    return library


@cache
def find_lazy_class(cls: type[torch.Tensor]) -> Any:
    _watch_data_assignments()
    return _TensorMimic(cls.__name__, (LazyTensor, cls), {}, mimics=cls)


@cache
def is_image_class(cls: type) -> bool:
    return cls is torch.Tensor or (cls.__module__, cls.__name__) == _TV_IMAGE


_TV_IMAGE = "torchvision.tv_tensors._image", "Image"


def make_tensor(pixels: Pixels, cls: type[torch.Tensor] = torch.Tensor) -> Any:
    if not LazyTensor.is_allowed:
        return pixels.evaluate().as_subclass(cls)
    tensor = _make_wrapper(
        find_lazy_class(cls), pixels.shape, dtype=pixels.nodes[0].dtype, device=_CPU
    )
    _forbid_pointer(tensor)
    tensor._lazy_pixels = pixels
    if fetch := scope.fetch:
        fetch.values.append(weakref.ref(tensor))
    return tensor


_CPU = torch.device("cpu")


def make_view(tensor: Any, pixels: Pixels, view: View | None, cls: type[torch.Tensor]) -> Any:
    """Return a tensor of `pixels`, which `view` would make of the real `tensor` without a copy."""
    if (storage := tensor._lazy_storage) is None:
        storage = tensor._lazy_storage = _Storage(tensor._lazy_pixels, [weakref.ref(tensor)])
    result = make_tensor(pixels, cls)
    result._lazy_storage = storage
    result._lazy_views = (*tensor._lazy_views, view) if view else tensor._lazy_views
    storage.members.append(weakref.ref(result))
    return result


def snapshot(tensor: Any) -> Pixels | None:
    """Return a copy of a real CHW or NCHW tensor's values, if kernels can take them."""
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided
    if not is_plain or tensor.requires_grad or tensor.ndim not in (3, 4) or not tensor.numel():
        return None
    if tensor.shape[-3] > MAX_CHANNELS or name_dtype(tensor.dtype) not in KERNEL_DTYPES:
        return None
    is_interleaved = tensor.shape[-3] > 1 and tensor.stride(-3) == 1
    images = (tensor.movedim(-3, -1) if is_interleaved else tensor).numpy()
    nodes = [
        Node.of_pixels(image.copy(), "tensor", is_planar=not is_interleaved)
        for image in (images if tensor.ndim == 4 else [images])
    ]
    return Pixels(tuple(nodes), tensor.ndim == 4, is_interleaved, not images.flags.c_contiguous)
