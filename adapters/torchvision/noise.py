"""Readers of torchvision's noise."""

from typing import Any

from ffcv_bridge.adapters.base import Reader
from ffcv_bridge.adapters.settings import decline, read_number
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.spec import InputSpec

_MAX_UINT8_NOISE = 16  # In multiples of white. Far larger noise overflows the library's int16.


def _read_gaussian_noise(transform: Any, given: InputSpec) -> d.Reading:
    if given.kind != "tensor":
        raise d.Declined("it expects tensors")
    mean, sigma = read_number("mean", transform.mean), read_number("sigma", transform.sigma, 0)
    for name, value in (("mean", mean), ("sigma", sigma)):
        if abs(value) > _MAX_UINT8_NOISE and not given.is_float:
            raise decline(name, value)
    white = 1 if given.is_float else 255
    return (d.Noise("normal", mean * white, sigma * white, clips=bool(transform.clip)),)


READERS: dict[str, Reader] = {"GaussianNoise": _read_gaussian_noise}
