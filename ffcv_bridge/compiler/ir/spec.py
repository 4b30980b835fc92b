"""Sample specs and output formats: what is known about the samples at one point of a pipeline."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch

from ffcv_bridge.compiler.ir.samples import (
    NATURAL_LAYOUT,
    PLAIN_MODES,
    Kind,
    Layout,
    find_kind,
    guess_layout,
    name_dtype,
    to_array,
    to_numpy_dtype,
    to_torch_dtype,
)

CPU = torch.device("cpu")

# A batch is one array or tensor, or a list of tensors such as each sample's boxes. With "objects",
# arrays and numbers are stacked, but dicts, lists and the like stay as they are.
Collation = Literal["stacked", "ragged", "objects"]
# How elements stand for the user's values: as they are, as uint8 that we scaled to 0..1 and must
# scale back, or as float16 bits in an int16, because Numba has no float16.
Encoding = Literal["plain", "rescaled", "float16_bits"]
MemoryFormat = Literal["contiguous", "channels_last"]
# The axes of a sample in a batch. "hw" is an image without a channel axis. A memory format stands
# for CHW that a conversion has made, after which `ToTorchImage` does nothing.
Axes = Literal["hw"] | Layout | MemoryFormat
# What made a value. A conversion of ours takes a transform's place, but not an FFCV operation's,
# whose JIT mode the next operation may inherit.
Maker = Literal["loader", "transform", "jit_operation", "python_operation"]


class InputSpec(NamedTuple):
    """The properties of a transform's input image that affect what the transform does."""

    kind: Kind
    dtype: str = "uint8"
    channels: int = 3
    tensor_class: type[torch.Tensor] = torch.Tensor
    is_mask: bool = False  # The input is passed as the mask of an image.

    @property
    def is_float(self) -> bool:
        return self.dtype != "uint8"

    def __str__(self) -> str:
        if self.kind == "pil":
            return f"PIL {PLAIN_MODES.get(self.channels)}"
        return f"{self.dtype} {'CHW tensor' if self.kind == 'tensor' else 'HWC array'}"


@dataclass(frozen=True)
class PilImage:
    kind: ClassVar[Kind] = "pil"
    device: ClassVar[torch.device] = CPU

    mode: str


@dataclass(frozen=True)
class Array:
    kind: ClassVar[Kind] = "numpy"
    device: ClassVar[torch.device] = CPU


@dataclass(frozen=True)
class Tensor:
    kind: ClassVar[Kind] = "tensor"

    device: torch.device = CPU
    cls: type[torch.Tensor] = torch.Tensor


@dataclass(frozen=True)
class PythonObject:
    """Anything else, such as a number or a tuple."""

    kind: ClassVar[None] = None

    device: torch.device = CPU  # Of the tensors that it holds.


@dataclass(frozen=True)
class OutputFormat:
    """The format of the batch that results from the user's own conversions.

    We convert samples as each step needs. Before the next FFCV operation, and at the end, we
    convert them back to this format, so that our conversions are never visible.
    """

    container: Array | Tensor = Array()
    axes: Axes | None = None  # None leaves them as they are.
    is_foreign: bool = False  # Chosen by a foreign transform, not by one of FFCV's operations.
    is_guessed: bool = False  # That this is an image with these axes is guessed from its shape.
    collation: Collation = "stacked"

    @property
    def kind(self) -> Kind:
        return self.container.kind

    @property
    def layout(self) -> Layout | None:
        return self.axes and ("hwc" if self.axes in ("hw", "hwc") else "chw")

    @property
    def torch_image(self) -> MemoryFormat | None:
        return self.axes if self.axes in ("contiguous", "channels_last") else None

    @property
    def is_ragged(self) -> bool:
        return self.collation == "ragged"

    @property
    def wants_interleaved(self) -> bool:
        """Whether CHW tensors that will end in this format are best stored as HWC in memory."""
        return self.axes in ("hw", "hwc", "channels_last")

    def as_tensor(self, device: torch.device | None = None) -> Self:
        return replace(self, container=Tensor(device or self.container.device))


@dataclass(frozen=True)
class SampleSpec:
    """The type of the samples. `shape` is that of one sample: the first, if sizes vary."""

    container: PilImage | Array | Tensor | PythonObject = PythonObject()
    layout: Layout | None = None
    shape: tuple[int, ...] = ()
    dtype: Any = None  # A torch dtype for tensors, otherwise a NumPy dtype.
    output: OutputFormat = OutputFormat()
    maker: Maker = "loader"
    encoding: Encoding = "plain"
    is_batch: bool = False  # Known to be one array or tensor, not a list of samples.
    is_declared: bool = False  # Declared by FFCV's operations alone, so the shape is certain.

    @classmethod
    def observe(
        cls, sample: Any, likely: Layout | None, output: OutputFormat, channels: int | None = None
    ) -> Self:
        """Return the spec of `sample`. `likely` is its layout if its shape is ambiguous."""
        kind = find_kind(sample)
        if kind is None:
            return cls(output=output)
        if kind == "pil":
            array = to_array(sample)
            return cls(PilImage(sample.mode), "hwc", array.shape, array.dtype, output)
        container = Tensor(sample.device, type(sample)) if kind == "tensor" else Array()
        shape = tuple(sample.shape)
        return cls(container, guess_layout(shape, likely, channels), shape, sample.dtype, output)

    @property
    def kind(self) -> Kind | None:
        return self.container.kind

    @property
    def device(self) -> torch.device:
        return self.container.device

    @property
    def pil_mode(self) -> str | None:
        return self.container.mode if isinstance(self.container, PilImage) else None

    @property
    def tensor_class(self) -> type[torch.Tensor]:
        return self.container.cls if isinstance(self.container, Tensor) else torch.Tensor

    @property
    def axes(self) -> Axes | None:
        return "hw" if len(self.shape) == 2 else self.layout

    @property
    def channels(self) -> int:
        if len(self.shape) != 3:
            return 1
        return self.shape[0 if self.layout == "chw" else 2]

    @property
    def is_uint8_image(self) -> bool:
        return self.layout is not None and name_dtype(self.dtype) == "uint8"

    @property
    def fits_kernels(self) -> bool:
        is_float_image = len(self.shape) == 3 and name_dtype(self.dtype) == "float32"
        return self.device == CPU and (self.is_uint8_image or is_float_image)

    @property
    def fits_pil(self) -> bool:
        return self.kind == "pil" or (self.is_uint8_image and self.channels in PLAIN_MODES)

    @property
    def is_kept_object(self) -> bool:
        """Whether samples must keep classes that shared memory would lose, as `tv_tensors` do."""
        is_plain = self.kind is not None and self.tensor_class is torch.Tensor
        return self.output.collation == "objects" and not is_plain

    def as_input(self, is_mask: bool = False) -> InputSpec:
        assert self.kind is not None
        return InputSpec(
            self.kind, name_dtype(self.dtype), self.channels, self.tensor_class, is_mask
        )

    @property
    def size(self) -> tuple[int, ...]:
        """An image's height and width."""
        return self.shape[1:] if self.layout == "chw" else self.shape[:2]

    def is_laid_out_as(self, other: "SampleSpec") -> bool:
        names = "kind", "layout", "shape", "device"
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def is_like(self, other: "SampleSpec") -> bool:
        """Whether the samples differ in nothing but their size."""
        names = "container", "layout", "dtype", "channels"
        is_like = all(getattr(self, name) == getattr(other, name) for name in names)
        return is_like and len(self.shape) == len(other.shape)

    def take_type(self, container: Array | Tensor, dtype: object) -> "SampleSpec":
        """`dtype` may be NumPy's or torch's. Raises `TypeError` if the container has none such."""
        convert = to_torch_dtype if isinstance(container, Tensor) else to_numpy_dtype
        return replace(self, container=container, dtype=convert(dtype))

    def take_shape(self, shape: tuple[int, ...]) -> "SampleSpec":
        if shape == self.shape:
            return self
        channels = self.channels if len(self.shape) == 3 else None
        return replace(self, shape=shape, layout=guess_layout(shape, self.layout, channels))

    def observe_result(self, given: "SampleSpec", result: object) -> "SampleSpec":
        """The spec of a foreign transform's `result`, after we converted its input to `given`.

        A conversion made by the transform itself is the user's, so it changes the output format.
        """
        kind = find_kind(result)
        output = self.output
        likely = given.layout if kind == given.kind else NATURAL_LAYOUT.get(kind)
        channels = given.channels if len(given.shape) == 3 else None
        after = replace(SampleSpec.observe(result, likely, output, channels), maker="transform")
        if kind is None:
            return after
        if output.is_ragged:
            return replace(after, layout=None, output=output.as_tensor(after.device))
        is_converted = kind != "pil" and len(after.shape) != len(given.shape)
        if kind == "tensor":
            # An array that we passed as a tensor stays a tensor if the transform changed its dtype.
            dtype_before = "uint8" if self.encoding == "rescaled" else name_dtype(self.dtype)
            is_converted |= output.kind == "numpy" and name_dtype(after.dtype) != dtype_before
            is_converted |= given.kind != "tensor" or after.layout != given.layout
        else:
            is_converted |= output.is_foreign or after.layout not in (given.layout, "hwc")
        has_moved = after.device != given.device
        device = after.device if has_moved else output.container.device
        if not is_converted and output.kind == "tensor":
            return replace(after, output=output.as_tensor(device))
        if not is_converted and device == CPU:
            return after
        is_chw = after.layout == "chw"
        output = OutputFormat(
            Tensor(device) if kind == "tensor" else Array(),
            "contiguous" if is_chw else after.axes,
            is_foreign=kind == "tensor" or is_chw,
            is_guessed=output.is_guessed or after.layout is None,
            collation=output.collation,
        )
        return replace(after, output=output)

    def update_output(self, before: "SampleSpec") -> "SampleSpec":
        """If a user's step changed the kind, layout or device, make that the output format."""
        if (self.kind, self.layout, self.device) == (before.kind, before.layout, before.device):
            return self
        container = Tensor(self.device) if self.kind == "tensor" else Array()
        if self.layout == before.layout:
            return replace(self, output=replace(self.output, container=container))
        return replace(self, output=OutputFormat(container, self.axes, is_guessed=True))

    def arrange(self, output: OutputFormat) -> "SampleSpec":
        """The spec of the same samples as one batch in the format `output`."""
        maker = "loader" if self.maker == "transform" else self.maker
        if self.kind is None:
            return replace(self, maker=maker, is_batch=True)
        layout = self.layout and (output.layout or self.layout)
        shape = self.shape
        if layout and output.axes == "hw" and self.channels == 1:
            shape = self.size
        elif layout != self.layout:
            shape = (self.channels, *self.size) if layout == "chw" else (*self.size, self.channels)
        return replace(
            self.take_type(output.container, self.dtype),
            layout=layout,
            shape=shape,
            maker=maker,
            encoding="plain" if self.encoding == "rescaled" else self.encoding,
            is_batch=not self.output.is_ragged,
        )

    def as_output(self) -> "SampleSpec":
        """The spec of the batch once it is converted back to its output format."""
        spec = replace(self, dtype=torch.uint8) if self.encoding == "rescaled" else self
        arranged = spec.arrange(self.output)
        return arranged.view_as_float16() if self.kind != arranged.kind == "tensor" else arranged

    def view_as_float16(self) -> "SampleSpec":
        """The spec of a tensor once its int16s are reinterpreted as the float16s they hold."""
        if self.encoding != "float16_bits":
            return self
        return replace(self, dtype=torch.float16, encoding="plain")

    def __str__(self) -> str:
        if self.kind is None:
            return "a Python object"
        if self.kind == "pil":
            return f"PIL {self.pil_mode}"
        noun = "tensor" if self.kind == "tensor" else "array"
        axes = self.layout.upper() if self.layout and len(self.shape) == 3 else str(self.shape)
        place = "" if self.device == CPU else f" on {self.device}"
        return f"{name_dtype(self.dtype)} {axes} {noun}{place}"


STORED_IMAGE = SampleSpec(Array(), "hwc", (0, 0, 3), np.dtype(np.uint8), OutputFormat(axes="hwc"))
