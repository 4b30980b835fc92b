"""The functions of torch that a lazy tensor answers or records, without making its pixels."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ffcv_bridge.adapters import templates
from ffcv_bridge.adapters.templates import BoundCall
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.samples import allocate_private, defer
from ffcv_bridge.lazy.nodes import KERNEL_DTYPES, Node
from ffcv_bridge.lazy.recording import record
from ffcv_bridge.lazy.scope import scope
from ffcv_bridge.lazy.tables import map_values
from ffcv_bridge.lazy.tensor import (
    RECORDERS,
    LazyTensor,
    Pixels,
    is_image_class,
    make_tensor,
    make_view,
)

_ARITHMETIC = ("add", "sub", "mul", "div", "true_divide", "neg", "clamp", "clip")
_OPERATORS = ("__rsub__", "__rmul__", "__radd__", "__truediv__", "__sub__", "__add__", "__mul__")
_CASTS = ("to", "float", "half", "bfloat16", "double", "long", "byte", "cpu")
_QUERIES = ("size", "dim", "is_floating_point", "is_complex", "element_size", "__len__")
_PROPERTIES = (
    "device",
    "layout",
    "is_cpu",
    "is_cuda",
    "is_meta",
    "is_sparse",
    "is_nested",
    "requires_grad",
)
_KEEPING_CLASS = ("clone", "to", "detach")  # torchvision's classes drop theirs in all others.
_ALL = slice(None)

TorchFunction = Callable[..., torch.Tensor]
Recorded = torch.Tensor | LazyTensor | None  # None makes the pixels, and leaves the call to torch.


def _recorder(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function of torch's function, the lazy tensor, its pixels and the arguments."""

    def register(recorder: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(
            function: TorchFunction, tensor: Any = None, /, *args: object, **kw: object
        ) -> Any:
            if not isinstance(tensor, LazyTensor) or tensor._lazy_pixels is None or "out" in kw:
                return None
            if tensor.mimicked is not torch.Tensor and _returns_subclasses():
                return None
            with contextlib.suppress(d.Declined, TypeError):  # torch has its own errors.
                return recorder(function, tensor, tensor._lazy_pixels, *args, **kw)
            return None

        functions = [
            getattr(owner, name, None) for owner in (torch, torch.Tensor) for name in names
        ]
        RECORDERS.update(dict.fromkeys(filter(callable, functions), guarded))
        return recorder

    return register


def _returns_subclasses() -> bool:
    return sys.modules["torchvision.tv_tensors._torch_function_helpers"]._must_return_subclass()


def _find_class(function: TorchFunction, tensor: LazyTensor) -> type[torch.Tensor]:
    keeps_class = function.__name__ in _KEEPING_CLASS and function is not torch.clone
    return tensor.mimicked if keeps_class else torch.Tensor


def _return_input(function: TorchFunction, tensor: LazyTensor, pixels: Pixels) -> Recorded:
    cls = _find_class(function, tensor)
    return tensor if cls is tensor.mimicked else make_view(tensor, pixels, None, cls)


def _answer(function: TorchFunction, *args: object, **kw: object) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kw)


@_recorder(*_ARITHMETIC, *_OPERATORS, *_CASTS)
def _map(
    function: TorchFunction, tensor: LazyTensor, pixels: Pixels, *args: object, **kw: object
) -> Recorded:
    if (mapped := _map_pixels(function, pixels, args, kw)) is None:
        return _return_input(function, tensor, pixels)
    return make_tensor(mapped, _find_class(function, tensor))


@_recorder(*(f"{name}_" for name in _ARITHMETIC), "__itruediv__")
def _map_in_place(
    function: TorchFunction, tensor: LazyTensor, pixels: Pixels, *args: object, **kw: object
) -> Recorded:
    mapped = _map_pixels(function, pixels, args, kw)
    if mapped and tensor._replace_pixels(mapped._replace(is_cropped=pixels.is_cropped)):
        return _return_input(function, tensor, tensor._lazy_pixels)  # type: ignore[arg-type]
    return None


def _map_pixels(
    function: TorchFunction, pixels: Pixels, args: tuple[object, ...], kw: dict[str, object]
) -> Pixels | None:
    if pixels.axes is not None and any(map(torch.is_tensor, (*args, *kw.values()))):
        raise d.Declined("its operand follows other axes than the table")
    return map_values(f"Tensor.{function.__name__}", function, pixels, args, kw)


@_recorder("clone")
def _clone(function: TorchFunction, tensor: LazyTensor, pixels: Pixels) -> Recorded:
    return make_tensor(pixels._replace(is_cropped=False), _find_class(function, tensor))


@_recorder("detach")
def _detach(function: TorchFunction, tensor: LazyTensor, pixels: Pixels) -> Recorded:
    return make_view(tensor, pixels, None, _find_class(function, tensor))


@_recorder("requires_grad_")
def _keep_without_gradient(
    function: TorchFunction, tensor: LazyTensor, pixels: Pixels, requires_grad: bool = True
) -> Recorded:
    return None if requires_grad else tensor


@_recorder("contiguous")
def _make_contiguous(function: TorchFunction, tensor: LazyTensor, pixels: Pixels) -> Recorded:
    """Whether a crop, or a tensor with an axis of one, is contiguous already depends on sizes."""
    rank = 3 + pixels.is_batch
    planar = tuple(range(rank))
    interleaved = (*range(rank - 3), rank - 2, rank - 1, rank - 3)
    axes = pixels.axes or planar
    if pixels.is_cropped or axes not in (planar, interleaved):
        return None
    if (axes == interleaved) == pixels.is_interleaved:
        return _return_input(function, tensor, pixels)
    if 1 in (pixels.nodes[0].spec.channels, *pixels.nodes[0].size):
        return None
    return make_tensor(pixels._replace(is_interleaved=axes == interleaved))


@_recorder("permute")
def _permute(
    function: TorchFunction, tensor: LazyTensor, pixels: Pixels, *order: Any, dims: Any = ()
) -> Recorded:
    order = tuple(dims or (order[0] if len(order) == 1 else order))
    plain = tuple(range(3 + pixels.is_batch))
    if tuple(sorted(order)) != plain or not all(type(axis) is int for axis in order):
        return None
    axes = tuple((pixels.axes or plain)[axis] for axis in order)
    permuted = pixels._replace(axes=None if axes == plain else axes)
    return make_view(tensor, permuted, lambda real: real.permute(order), torch.Tensor)


@_recorder("unsqueeze")
def _unsqueeze(function: TorchFunction, tensor: LazyTensor, pixels: Pixels, dim: int) -> Recorded:
    return _index(function, tensor, pixels, None) if dim == 0 else None


@_recorder("squeeze")
def _squeeze(function: TorchFunction, tensor: LazyTensor, pixels: Pixels, dim: int) -> Recorded:
    return _index(function, tensor, pixels, 0) if dim == 0 and len(pixels.nodes) == 1 else None


@_recorder("__getitem__")
def _index(function: TorchFunction, tensor: LazyTensor, pixels: Pixels, index: Any) -> Recorded:
    if pixels.axes is not None:
        return None
    if index is None and not pixels.is_batch:
        chosen = pixels._replace(is_batch=True)
    elif type(index) is int and pixels.is_batch and -len(pixels.nodes) <= index < len(pixels.nodes):
        chosen = pixels._replace(nodes=(pixels.nodes[index],), is_batch=False)
    elif call := _read_window(index, pixels):
        chosen = record_pixels("slicing", call, pixels, lambda real: real[index])
        chosen = chosen._replace(is_interleaved=pixels.is_interleaved, is_cropped=True)
    else:
        return None
    return make_view(tensor, chosen, lambda real: real[index], torch.Tensor)


def _read_window(index: Any, pixels: Pixels) -> BoundCall | None:
    """Read `[..., rows, columns]`."""
    if type(index) is not tuple or not all(part is ... or type(part) is slice for part in index):
        return None
    if index[:-2] not in ((...,), (_ALL,) * (2 if pixels.is_batch else 1)) or ... in index[-2:]:
        return None
    rows, columns = (range(side)[part] for side, part in zip(pixels.nodes[0].size, index[-2:]))  # noqa: B905
    if not (rows and columns and rows.step == columns.step == 1):
        return None
    return templates.crop(len(rows), len(columns), rows.start, columns.start)


@_recorder("flip")
def _flip(
    function: TorchFunction, tensor: LazyTensor, pixels: Pixels, *axes: Any, dims: Any = ()
) -> Recorded:
    axes = tuple(dims or (axes[0] if len(axes) == 1 and type(axes[0]) is not int else axes))
    rank = 3 + pixels.is_batch
    call = {-1: templates.MIRROR, -2: templates.FLIP}.get(axes[0] % rank - rank if axes else 0)
    if call is None or len(axes) != 1 or not -rank <= axes[0] < rank or pixels.axes is not None:
        return None
    return make_tensor(record_pixels("Tensor.flip", call, pixels, lambda real: real.flip(axes)))


def _stack(function: TorchFunction, tensors: Any = (), dim: int = 0, **others: Any) -> Recorded:
    """Record `stack` of images, and `cat` of batches."""
    classes = {tensor.__class__ for tensor in tensors}
    if dim != 0 or others.keys() - {"out"} or not all(map(is_image_class, classes)):
        return None
    if classes != {torch.Tensor} and _returns_subclasses():
        return None
    out = others.get("out")
    if out is None and (batch := _join(function, tensors)):
        return make_tensor(batch)
    return _write_rows(tensors, out) if function is torch.stack else None


def _write_rows(rows: Sequence[Any], out: Any) -> torch.Tensor | None:
    """Stack tensors, of which the lazy ones are computed straight into their place."""
    if len({(row.shape, row.dtype) for row in rows}) > 1:
        return None
    shape = len(rows), *rows[0].shape
    dtype = rows[0].dtype
    writers = list(map(defer, rows))
    real = [row for row, writer in zip(rows, writers, strict=True) if writer is None]
    if not all(
        row.is_cpu and row.layout == torch.strided and not row.requires_grad for row in real
    ):
        return None
    if out is None and len(shape) == 4:  # With more axes, torch may keep an order of HWC.
        out, _ = (scope.fetch.allocate if scope.fetch else allocate_private)(shape, dtype)
    if type(out) is not torch.Tensor or (out.shape, out.dtype) != (shape, dtype):
        return None
    if not (out.is_cpu and out.is_contiguous()) or out.requires_grad:
        return None
    start = out.data_ptr()
    step = out.nbytes // len(rows)
    for number, (row, writer) in enumerate(zip(rows, writers, strict=True)):
        if writer is None:
            out[number] = row
        else:
            writer.write(start + number * step, interleaved=False)
    return out


def _join(function: TorchFunction, tensors: Sequence[Any]) -> Pixels | None:
    parts: list[Any] = [getattr(tensor, "_lazy_pixels", None) for tensor in tensors]
    if not all(parts) or any(part.axes for part in parts):
        return None
    nodes = tuple(node for part in parts for node in part.nodes)
    is_alike = len({(node.spec, node.size) for node in nodes}) == 1
    if not is_alike or {part.is_batch for part in parts} != {function is torch.cat}:
        return None
    if any(part.is_interleaved and part.is_batch for part in parts):  # torch may keep that order.
        return None
    return Pixels(nodes, is_batch=True)


def record_pixels(
    name: str,
    call: BoundCall,
    pixels: Pixels,
    library: Callable[[torch.Tensor], torch.Tensor],
    is_v2: bool = False,
) -> Pixels:
    """Return the pixels after a call on each image. Raises `Declined`."""
    if pixels.axes is not None or pixels.nodes[0].spec.dtype not in KERNEL_DTYPES:
        raise d.Declined(f"its input is a {pixels.nodes[0].spec.dtype} {pixels.shape} tensor")

    def call_library(probe: Node) -> torch.Tensor:
        given = pixels._replace(nodes=(probe,)).evaluate()
        if pixels.is_cropped:  # The result's layout may depend on gaps between the rows.
            strides = [step * 2 if step > given.stride(-1) else step for step in given.stride()]
            given = torch.empty_strided(given.shape, strides, dtype=given.dtype).copy_(given)
        result = library(given)
        return result[0] if pixels.is_batch else result

    layout = pixels.is_interleaved
    variant = is_v2, pixels.is_batch, pixels.is_cropped
    results = [record(name, call, node, call_library, layout, variant) for node in pixels.nodes]
    return Pixels(tuple([node for node, _ in results]), pixels.is_batch, results[0][1])


RECORDERS.update(dict.fromkeys([torch.stack, torch.cat], _stack))
RECORDERS.update({getattr(torch.Tensor, name): _answer for name in _QUERIES})
RECORDERS.update({getattr(torch.Tensor, name).__get__: _answer for name in _PROPERTIES})
RECORDERS[torch.is_floating_point] = _answer
