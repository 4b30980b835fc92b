"""`wrap`: attaches options to a transform. With FFCV installed, the result is an operation."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from numpy.typing import DTypeLike

from ffcv_bridge.adapters.base import name_transform
from ffcv_bridge.adapters.calling.calls import DeclaredResult
from ffcv_bridge.compiler.ir.samples import KINDS, Kind, name_dtype
from ffcv_bridge.ffcv_compat import HAS_FFCV
from ffcv_bridge.loading.plan.entries import Options, WrappedTransform, is_operation
from ffcv_bridge.loading.plan.parse.specs import check_step
from ffcv_bridge.utils.errors import PipelineError

Wrapped = WrappedTransform
if HAS_FFCV:
    from ffcv_bridge.ffcv_compat.wrapping import Wrapped

_CONTRADICTIONS = (("pil", False), ("list", True))  # Of `input` and `per_sample`.


def wrap(
    transform: object,
    *,
    input: Kind | Literal["list"] | None = None,
    per_sample: bool | None = None,
    shape: Sequence[int] | None = None,
    dtype: torch.dtype | DTypeLike | None = None,
    compile: bool = True,
) -> Any:
    """Return a step that applies `transform`: an FFCV `Operation`, if FFCV is installed.

    Our `Loader` needs this only for the keywords, which override detection. The operation also
    works in `ffcv.Loader`, wherever no compiled operation follows it.

    Args:
        transform: A torchvision, albumentations, timm or kornia transform, a module or a function.
        input: Hand it a `"pil"` image, an HWC `"numpy"` array, a CHW `"tensor"`, or a `"list"` of
            the batch's samples.
        per_sample: Whether it gets one sample at a time, or the whole batch.
        shape: The shape of each sample that it returns. Any other shape is an error.
        dtype: Their NumPy or torch type. With `input`, `shape` and `dtype`, it is not probed.
        compile: False calls it in its own library even if there is a kernel for it.
    """
    check_step(transform, "The argument of wrap()")
    if input not in (None, "list", *KINDS) or (input, per_sample) in _CONTRADICTIONS:
        raise PipelineError(
            f"wrap() cannot hand over {input!r}.",
            remedy="Use input='pil', 'numpy' or 'tensor' for a sample. A whole batch is 'numpy', "
            "'tensor' or 'list'.",
        )
    try:
        declared = DeclaredResult(
            None if shape is None else tuple(map(int, shape)),
            None if dtype is None else name_dtype(dtype),
            isinstance(dtype, torch.dtype),
        )
    except (TypeError, ValueError) as error:
        raise PipelineError(
            f"wrap() takes a tuple for shape and a NumPy or torch type for dtype: {error}."
        ) from None
    if input == "list":
        options = Options(None, "list", declared, compile)
    elif per_sample is None:
        options = Options(input, None, declared, compile)
    else:
        options = Options(input, "sample" if per_sample else "batch", declared, compile)
    if not (is_operation(transform) or isinstance(transform, WrappedTransform)):
        return Wrapped(transform, options)
    if options == Options():
        return transform
    raise PipelineError(
        f"{name_transform(transform)} is an FFCV operation already, so wrap()'s keywords cannot "
        "apply.",
        remedy="Use it as it is, or wrap the transform itself.",
    )
