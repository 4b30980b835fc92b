"""Readers of the warps and rescalings that behave unlike their namesakes in albumentations."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from ffcv_bridge.adapters.albumentations import distortions, geometry
from ffcv_bridge.adapters.base import copy_with
from ffcv_bridge.adapters.settings import (
    decline,
    draw_within,
    read_integers,
    read_positive_range,
    read_range,
)
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH
from ffcv_bridge.compiler.ir.spec import InputSpec

_MAX_CELLS = 32  # A grid distortion has a branch for each smaller number of cells.
_MAX_POINTS = 256


def _spread_fill(transform: Any, given: InputSpec) -> Any:
    """A single number fills every channel. In albumentations' distortions it fills the first."""
    is_single = not isinstance(transform.fill, tuple | list)
    return copy_with(transform, fill=(transform.fill,) * given.channels) if is_single else transform


def read_as_in_albumentations(transform: object, given: InputSpec) -> d.Reading:
    return distortions.READERS[type(transform).__name__](_spread_fill(transform, given), given)


def read_grid(transform: object, given: InputSpec) -> d.Reading:
    """There are never more cells than the image's shorter side has pixels."""
    (grid,) = read_as_in_albumentations(transform, given)
    assert isinstance(grid, d.GridDistortion)
    if grid.cells > _MAX_CELLS:
        raise decline("num_steps", grid.cells)
    reading: d.Reading = (replace(grid, cells=1),)
    for cells in range(2, grid.cells + 1):
        reading = (
            d.When(e.minimum(HEIGHT, WIDTH) < cells, reading, (replace(grid, cells=cells),)),
        )
    return reading


def read_elastic(transform: Any, given: InputSpec) -> d.Reading:
    rows, columns = read_integers("control_grid_shape", transform.control_grid_shape, (2,), 4)
    if max(rows, columns) > _MAX_POINTS:
        raise decline("control_grid_shape", transform.control_grid_shape)
    share = draw_within(transform, "displacement_range", minimum=0)
    sampling = d.Sampling(**geometry.read_warp_style(transform, given))
    return (d.SplineDistortion(sampling, share * (e.minimum(HEIGHT, WIDTH) - 1), rows, columns),)


def read_random_scale(transform: Any, given: InputSpec) -> d.Reading:
    """A dict of ranges scales each axis by a draw of its own."""
    ranges = transform.scale_range
    if isinstance(ranges, dict):
        draws = [e.uniform(*read_range("scale_range", ranges[axis])) + 1 for axis in "yx"]
    else:
        draws = [e.uniform(*read_range("scale_range", ranges)) + 1] * 2
    y, x = e.variable(0), e.variable(1)
    size = e.maximum(e.trunc(HEIGHT * y), 1), e.maximum(e.trunc(WIDTH * x), 1)
    return (d.Let(tuple(draws), geometry.resize(transform, *size, shrinks=(y < 1) + (x < 1))),)


def read_downscale(transform: Any, given: InputSpec) -> d.Reading:
    """Two ordinary resizes. albumentations rounds the smaller size, and samples by the scale."""
    scale, height, width = map(e.variable, range(3))
    down, up = (
        SimpleNamespace(interpolation=transform.interpolation_pair[name])
        for name in ("downscale", "upscale")
    )
    smaller = geometry.resize(down, e.trunc(height * scale), e.trunc(width * scale))
    draw = e.uniform(*read_positive_range("scale_range", transform.scale_range))
    reading = smaller + geometry.resize(up, height, width)
    return (d.Let((draw, HEIGHT, WIDTH), reading, keeps_size=True),)
