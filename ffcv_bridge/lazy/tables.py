"""Records a function that maps each value by itself, as the look-up table that it computes.

The function is called once, on all that the 256 uint8 values have become. So the result is exact,
whatever the library's arithmetic.
"""

import copy
import marshal
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch

from ffcv_bridge.compiler.codegen.builder import ProgramPart
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.samples import name_dtype
from ffcv_bridge.lazy.nodes import MAX_CHANNELS, make_spec
from ffcv_bridge.lazy.programs import Fragment
from ffcv_bridge.lazy.recording import UNUSUAL, extend
from ffcv_bridge.lazy.scope import run_unhooked
from ffcv_bridge.lazy.tensor import Pixels

_MAX_TABLES = 256
# A number that is drawn for each sample would need a new program each time, which takes too long.
_MAX_VARIANTS = 32
_SCALARS = (bool, int, float, str, type(None), torch.dtype, torch.device)


class _Tabulated(NamedTuple):
    fragment: Fragment
    returns_input: bool  # The function does nothing to this dtype, and makes no copy.


_tables: dict[Hashable, _Tabulated] = {}


def map_values(
    name: str,
    function: Callable[..., Any],
    pixels: Pixels,
    args: tuple[Any, ...],
    kw: dict[str, Any],
    read_statistics: Callable[..., tuple[Any, Any]] | None = None,
) -> Pixels | None:
    """Return the result, or None if that is the input itself. Raises `Declined`.

    `read_statistics` finds the mean and the deviation in the arguments of a normalisation.
    """
    first = pixels.nodes[0]
    is_per_channel = read_statistics is not None
    try:
        frozen = marshal.dumps((args, kw), 2)  # For plain numbers, many times as fast as `_freeze`.
    except ValueError:
        frozen = _freeze((args, *kw.items()), is_per_channel)
    key = function, first.spec, pixels.is_batch, torch.get_default_dtype(), frozen
    if (table := _tables.get(key)) is None:
        _freeze((args, *kw.items()), is_per_channel)  # It declines arrays, which `marshal` takes.
        if len(_tables) >= _MAX_TABLES:
            _tables.clear()
        statistics = read_statistics(*args, **kw) if read_statistics else ()
        apply = partial(_apply, function, pixels.is_batch, *copy.deepcopy((args, kw)))
        table = _tables[key] = run_unhooked(lambda: _make_table(apply, pixels, *statistics))
    if table.returns_input:
        return None
    if not first.prefix.has_room(table.fragment, _MAX_VARIANTS):
        raise d.Declined("its numbers keep changing")
    nodes = tuple([extend(name, node, table.fragment, size=node.size) for node in pixels.nodes])
    return Pixels(nodes, pixels.is_batch, pixels.is_interleaved, False, pixels.axes)


def _freeze(value: Any, is_per_channel: bool) -> Any:
    """Return a key that tells 1 from 1.0. A tensor must not vary along the height or the width."""
    if type(value) in _SCALARS:
        return type(value), value
    if type(value) in (tuple, list):
        return tuple([_freeze(part, is_per_channel) for part in value])
    if type(value) is torch.Tensor and value.is_cpu and not value.requires_grad:
        is_flat = is_per_channel and value.ndim == 1
        if value.numel() <= MAX_CHANNELS and (is_flat or set(value.shape[-2:]) <= {1}):
            return value.dtype, value.shape, *value.flatten().tolist()
    raise d.Declined(UNUSUAL)


def _apply(
    function: Callable[..., Any], is_batch: bool, args: Any, kw: Any, image: torch.Tensor
) -> torch.Tensor:
    """Apply a function of (N)CHW tensors to an HWC one."""
    given = image.movedim(2, 0)[None] if is_batch else image.movedim(2, 0)
    version = given._version
    result = function(given, *args, **kw)
    if result is given and given._version == version:
        return image
    if not (result.is_cpu and result.shape == given.shape and not result.is_complex()):
        raise d.Declined(UNUSUAL)
    return (result[0] if is_batch else result).movedim(0, 2)


def _make_table(
    apply: Callable[[torch.Tensor], torch.Tensor],
    pixels: Pixels,
    mean: Any = None,
    deviation: Any = 1,
) -> _Tabulated:
    given = pixels.nodes[0].spec
    with torch.inference_mode(False):  # `_apply` reads the tensor's version.
        probe = torch.zeros(1, 256, given.channels, dtype=pixels.nodes[0].dtype, device="cpu")
        try:
            result = apply(probe)
        except Exception as error:  # The library will raise it again, for the real tensor.
            raise d.Declined(UNUSUAL) from error
    table = d.LookUpTable(apply)
    if mean is not None:
        table = d.LookUpTable(apply, *(_list_floats(numbers) for numbers in (mean, deviation)))
    spec = make_spec("tensor", name_dtype(result.dtype), given.channels)
    return _Tabulated(Fragment([ProgramPart((table,))], given, spec), returns_input=result is probe)


def _list_floats(numbers: Any) -> tuple[float, ...]:
    return tuple(torch.as_tensor(numbers, device="cpu").float().flatten().tolist())
