"""Sample specs and output formats: what is known about the samples at one point of a pipeline."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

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
class OutputFormat:
    """The format of the batch that results from the user's own conversions.

    We convert samples as each step needs. Before the next FFCV operation, and at the end, we
    convert them back to this format, so that our conversions are never visible.
    """

    kind: Literal["numpy", "tensor"] = "numpy"
    layout: Layout | None = None
    device: torch.device = CPU
    torch_image: MemoryFormat | None = None  # Set once it is CHW, so ToTorchImage is a no-op.
    is_foreign: bool = False  # Chosen by a foreign transform, not by one of FFCV's operations.
    is_guessed: bool = False  # That this is an image of this layout is guessed from its shape.
    is_flat: bool = False  # Images are held without a channel axis.
    collation: Collation = "stacked"

    @property
    def is_ragged(self) -> bool:
        return self.collation == "ragged"

    @property
    def wants_interleaved(self) -> bool:
        """Whether CHW tensors that will end in this format are best stored as HWC in memory."""
        return self.torch_image == "channels_last" or self.layout == "hwc"


@dataclass(frozen=True)
class SampleSpec:
    """The type of the samples. `shape` is that of one sample: the first, if sizes vary."""

    kind: Kind | None  # None for anything else, such as a number or a tuple.
    layout: Layout | None
    shape: tuple[int, ...]
    dtype: Any  # A torch dtype for tensors, otherwise a NumPy dtype.
    output: OutputFormat
    device: torch.device = CPU
    is_batch: bool = False  # Known to be one array or tensor, not a list of samples.
    is_foreign: bool = False  # Unconverted since a foreign transform returned it.
    is_declared: bool = False  # Declared by FFCV's operations alone, so the shape is certain.
    jit_mode: bool | None = None  # As FFCV's operations set it; None after a foreign step.
    pil_mode: str | None = None
    tensor_class: type[torch.Tensor] = torch.Tensor
    encoding: Encoding = "plain"

    @classmethod
    def observe(
        cls, sample: Any, likely: Layout | None, output: OutputFormat, channels: int | None = None
    ) -> Self:
        """Return the spec of `sample`. `likely` is its layout if its shape is ambiguous."""
        kind = find_kind(sample)
        if kind is None:
            return cls(None, None, (), None, output)
        if kind == "pil":
            array = to_array(sample)
            return cls(kind, "hwc", array.shape, array.dtype, output, pil_mode=sample.mode)
        shape = tuple(sample.shape)
        spec = cls(kind, guess_layout(shape, likely, channels), shape, sample.dtype, output)
        if kind == "tensor":
            return replace(spec, device=sample.device, tensor_class=type(sample))
        return spec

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

    def take_state(self, state: Any) -> "SampleSpec":
        """The spec after an FFCV operation that declared `state`."""
        device = torch.device(state.device)
        stays_tensor = self.kind == "tensor" and not state.jit_mode
        is_tensor = isinstance(state.dtype, torch.dtype) or device != CPU or stays_tensor
        dtype = (to_torch_dtype if is_tensor else to_numpy_dtype)(state.dtype)
        shape = tuple(map(int, state.shape))
        after = replace(
            self,
            kind="tensor" if is_tensor else "numpy",
            dtype=dtype,
            device=device,
            jit_mode=state.jit_mode,
        )
        if self.encoding == "float16_bits" and name_dtype(dtype) != "int16":
            after = replace(after, encoding="plain")
        return after.take_shape(shape).update_output(self)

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
        after = replace(SampleSpec.observe(result, likely, output, channels), is_foreign=True)
        if kind is None:
            return after
        if output.is_ragged:
            return replace(after, layout=None, output=replace(output, device=after.device))
        is_converted = kind != "pil" and len(after.shape) != len(given.shape)
        if kind == "tensor":
            # An array that we passed as a tensor stays a tensor if the transform changed its dtype.
            dtype_before = "uint8" if self.encoding == "rescaled" else name_dtype(self.dtype)
            is_converted |= output.kind == "numpy" and name_dtype(after.dtype) != dtype_before
            is_converted |= given.kind != "tensor" or after.layout != given.layout
        else:
            is_converted |= output.is_foreign or after.layout not in (given.layout, "hwc")
        device = output.device if after.device == given.device else after.device
        if not is_converted:
            return replace(after, output=replace(output, device=device))
        is_tensor = kind == "tensor"
        is_chw = after.layout == "chw"
        output = OutputFormat(
            "tensor" if is_tensor else "numpy",
            after.layout,
            device if is_tensor else CPU,
            is_foreign=is_tensor or is_chw,
            torch_image="contiguous" if is_chw else None,
            is_guessed=output.is_guessed or after.layout is None,
            is_flat=len(after.shape) == 2,
            collation=output.collation,
        )
        return replace(after, output=output)

    def update_output(self, before: "SampleSpec") -> "SampleSpec":
        """If a user's step changed the kind, layout or device, make that the output format."""
        if (self.kind, self.layout, self.device) == (before.kind, before.layout, before.device):
            return self
        kind: Literal["numpy", "tensor"] = "tensor" if self.kind == "tensor" else "numpy"
        if self.layout == before.layout:
            return replace(self, output=replace(self.output, kind=kind, device=self.device))
        is_flat = len(self.shape) == 2
        output = OutputFormat(kind, self.layout, self.device, is_guessed=True, is_flat=is_flat)
        return replace(self, output=output)

    def arrange(self, output: OutputFormat) -> "SampleSpec":
        """The spec of the same samples as one batch in the format `output`."""
        if self.kind is None:
            return replace(self, is_batch=True, is_foreign=False)
        layout = self.layout and (output.layout or self.layout)
        shape = self.shape
        if layout is not None and (layout != self.layout or output.is_flat):
            height, width = self.size
            if layout == "chw":
                shape = (self.channels, height, width)
            else:
                is_flat = output.is_flat and self.channels == 1
                shape = (height, width) if is_flat else (height, width, self.channels)
        dtype = (to_torch_dtype if output.kind == "tensor" else to_numpy_dtype)(self.dtype)
        arranged = SampleSpec(output.kind, layout, shape, dtype, self.output, output.device)
        return replace(
            arranged,
            is_batch=not self.output.is_ragged,
            is_declared=self.is_declared,
            jit_mode=self.jit_mode,
            encoding="plain" if self.encoding == "rescaled" else self.encoding,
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


UNKNOWN = SampleSpec(None, None, (), None, OutputFormat())
STORED_IMAGE = SampleSpec("numpy", "hwc", (0, 0, 3), np.dtype(np.uint8), OutputFormat(layout="hwc"))
