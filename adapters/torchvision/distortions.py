"""Readers of torchvision's warps that are not affine."""

from dataclasses import replace
from typing import Any

from ffcv_bridge.adapters import homographies
from ffcv_bridge.adapters.base import Reader
from ffcv_bridge.adapters.settings import decline, read_number, read_numbers
from ffcv_bridge.adapters.torchvision.settings import find_fill, read_warp_style
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, Expression
from ffcv_bridge.compiler.ir.spec import InputSpec


def _read_perspective(transform: Any, given: InputSpec) -> d.Reading:
    scale = read_number("distortion_scale", transform.distortion_scale, minimum=0)

    def draw(side: Expression, is_far: int) -> Expression:
        reach = e.trunc(scale * (side // 2))
        return e.integer(side - 1 - reach, side - 1) if is_far else e.integer(0, reach)

    corners = [(draw(WIDTH, x), draw(HEIGHT, y)) for x, y in ((0, 0), (1, 0), (1, 1), (0, 1))]
    to_square = homographies.invert(homographies.map_square_to(corners))
    matrix = homographies.scale_output(to_square, WIDTH - 1, HEIGHT - 1)
    warp = homographies.warp(matrix, HEIGHT, WIDTH, d.Sampling(**read_warp_style(transform, given)))
    return d.sometimes(read_number("p", transform.p), warp)


def _read_elastic(transform: Any, given: InputSpec) -> d.Reading:
    alpha_x, alpha_y = read_numbers("alpha", transform.alpha, (2,))
    sigma, sigma_y = read_numbers("sigma", transform.sigma, (2,), minimum=0)
    if sigma != sigma_y:
        raise decline("sigma", transform.sigma)
    sampling = d.Sampling(**read_warp_style(transform, given))
    if sampling.filter == "bicubic":
        raise decline("interpolation", sampling.filter)
    rim: Any = "soft" if find_fill(transform, given) is None else "masked"
    distortion = d.ElasticDistortion(
        replace(sampling, rim=rim, rounding="torch"),  # A PIL image is warped as a tensor.
        amplitude_x=alpha_x / 2,  # Alpha is in `grid_sample`'s units: the image is 2 wide.
        amplitude_y=alpha_y / 2,
        sigma=sigma,
        radius=int(8 * sigma + 1) // 2,
        edge="reflect",
        noise="uniform",
        planes="separate",
    )
    return (distortion,)


READERS: dict[str, Reader] = {
    "ElasticTransform": _read_elastic,
    "RandomPerspective": _read_perspective,
}
