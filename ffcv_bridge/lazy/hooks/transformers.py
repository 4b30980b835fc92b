"""Hooks on Hugging Face's image processors, which draw nothing.

A processor that leaves the work to its backend is recorded whole, which saves its Python. Any other
gets lazy tensors from `process_image`, and ends in torchvision's hooked functions.
"""

from types import ModuleType
from typing import Any

from ffcv_bridge.adapters import transformers
from ffcv_bridge.adapters.calling.describing import Described
from ffcv_bridge.adapters.parity.transforms import check_parity
from ffcv_bridge.compiler.codegen.builder import ProgramPart
from ffcv_bridge.compiler.ir.descriptions import Declined
from ffcv_bridge.compiler.ir.samples import materialize
from ffcv_bridge.compiler.ir.spec import InputSpec
from ffcv_bridge.lazy.array import wrap_array
from ffcv_bridge.lazy.checks import verdicts
from ffcv_bridge.lazy.hooks.patching import Library, hook
from ffcv_bridge.lazy.hooks.settings import SettingsCache
from ffcv_bridge.lazy.hooks.torchvision import read_image
from ffcv_bridge.lazy.nodes import Node, make_spec
from ffcv_bridge.lazy.programs import Fragment
from ffcv_bridge.lazy.recording import CHECKED_SIZE, extend
from ffcv_bridge.lazy.scope import scope
from ffcv_bridge.lazy.tensor import Pixels, make_tensor, snapshot
from ffcv_bridge.utils.errors import SampleError

_fragments = SettingsCache[Fragment]()


def _preprocess(library: Library, processor: Any, *args: Any, **kw: Any) -> object:
    if scope.is_active and (call := transformers.read_call(processor, args, kw)):
        images, tensor_type = call
        try:
            values = _make_values(
                processor, [_record(processor, image) for image in images], tensor_type
            )
        except (Declined, SampleError):  # The library may still end in hooked functions.
            pass
        else:
            return transformers.make_result(values)
    return library(processor, *args, **kw)


def _record(processor: Any, image: Any) -> Node:
    pixels = read_image(image) or getattr(image, "_lazy_pixels", None) or snapshot(image)
    node = pixels.nodes[0] if pixels and not (pixels.is_batch or pixels.axes) else None
    if node is None and not transformers.is_ambiguous(image):
        node = getattr(wrap_array(image), "node", None)
    if node is None:
        raise Declined("kernels cannot take the image")
    kind = "pil" if hasattr(image, "getbands") else node.spec.kind
    given = make_spec(kind, node.spec.dtype, node.spec.channels)
    key: Any = type(processor), given
    fragment = _fragments.find(vars(processor), key, lambda: _compile(processor, given))
    return extend("preprocess", node, fragment)


def _compile(processor: Any, given: InputSpec) -> Fragment:
    pixel_values = transformers.PixelValues(processor)
    described = Described(pixel_values, given, *pixel_values.read(given))
    check_parity(described, CHECKED_SIZE, verdicts)
    result = make_spec("tensor", described.result.dtype, described.result.channels)
    return Fragment([ProgramPart(described.reading, type(processor).__name__)], given, result)


def _make_values(processor: Any, nodes: list[Node], tensor_type: Any) -> Any:
    if tensor_type is None:
        is_numpy = processor.backend == "pil"
        tensors = [make_tensor(Pixels((node,))) for node in nodes]
        return [materialize(tensor).numpy() for tensor in tensors] if is_numpy else tensors
    if len({(node.spec, node.size) for node in nodes}) != 1:
        raise Declined("the library has an error for results of differing sizes")
    batch = make_tensor(Pixels(tuple(nodes), is_batch=True))
    return materialize(batch).numpy() if tensor_type == "np" else batch


def _process_image(library: Library, processor: Any, image: Any, *args: Any, **kw: Any) -> object:
    """The library makes a contiguous CHW tensor of a PIL image."""
    is_rgb = getattr(image, "mode", None) == "RGB" and not args and kw.get("device") is None
    if is_rgb and (pixels := read_image(image)):
        return make_tensor(pixels._replace(is_interleaved=False))
    return library(processor, image, *args, **kw)


def _install(backends: ModuleType) -> None:
    hook(backends.BaseImageProcessor, "preprocess", _preprocess)
    hook(backends.TorchvisionBackend, "process_image", _process_image)


INSTALLERS = {transformers.BACKENDS: _install}
