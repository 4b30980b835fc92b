"""Readers of albumentations' warps that are not affine."""

from dataclasses import replace
from functools import reduce

from ffcv_bridge.adapters import homographies
from ffcv_bridge.adapters.albumentations.geometry import read_sampling
from ffcv_bridge.adapters.homographies import Point
from ffcv_bridge.adapters.settings import Reader, Settings
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, Expression
from ffcv_bridge.compiler.ir.spec import InputSpec

_MAX_INSET = 0.32  # Perspective moves a corner inwards by less than this share of a side.
_MIN_SIDE = 2


def _read_sampling(settings: Settings, given: InputSpec) -> d.Sampling:
    sampling = read_sampling(settings, given)
    fill = sampling.border.fill
    if any(fill) and given.channels > 4:  # The library would fill each four channels alike.
        raise settings.fill.decline()
    # These transforms pass the fill to OpenCV as it is, so a single number fills only one channel.
    fill = (fill + (0,) * given.channels)[: given.channels]
    return replace(sampling, border=replace(sampling.border, fill=fill))


def _read_elastic(settings: Settings, given: InputSpec) -> d.Reading:
    alpha = settings.alpha.number()
    sigma = settings.sigma.number(low=1)
    is_uniform = settings.noise_distribution.require("gaussian", "uniform") == "uniform"
    distortion = d.ElasticDistortion(
        _read_sampling(settings, given),
        amplitude_x=alpha,
        amplitude_y=alpha,
        sigma=sigma,
        radius=8 if settings.approximate else round(8 * sigma + 1) // 2,
        edge="edge",
        noise="uniform" if is_uniform else "normal",
        planes="shared" if settings.same_dxdy else "stacked",
    )
    return (distortion,)


def _read_optical(settings: Settings, given: InputSpec) -> d.Reading:
    sampling = _read_sampling(settings, given)
    strength = settings.distort_limit.draw()
    if settings.mode.require("camera", "fisheye") == "camera":
        # OpenCV puts the output's middle half a pixel before the source's.
        return (d.RadialDistortion(sampling, HEIGHT, WIDTH, strength, strength, shift=0.5),)
    radius = e.sqrt(HEIGHT * HEIGHT + WIDTH * WIDTH) / 2
    return (d.RadialDistortion(sampling, radius, radius, strength, 0),)


def _read_grid(settings: Settings, given: InputSpec) -> d.Reading:
    cells = settings.num_steps.integer(low=1)
    stretch = settings.distort_limit.range(low=-1)
    sampling = _read_sampling(settings, given)
    return (d.GridDistortion(sampling, cells, stretch, bool(settings.normalized)),)


def _draw_corners(scale: Expression) -> list[Point]:
    def draw(side: Expression, is_far: int) -> Expression:
        inset = abs(e.stepped_normal(d.NORMAL_STEPS) * scale)
        inset -= inset // _MAX_INSET * _MAX_INSET
        return (1 - inset if is_far else inset) * side

    return [(draw(WIDTH, x), draw(HEIGHT, y)) for x, y in ((0, 0), (1, 0), (1, 1), (0, 1))]


def _measure_side(corners: list[Point], first: int, second: int) -> Expression:
    """Return the distance of two corners. If it is too short, they are moved apart, in place."""
    (x0, y0), (x1, y1) = corners[first], corners[second]
    length = e.sqrt((x0 - x1) * (x0 - x1) + (y0 - y1) * (y0 - y1))
    step = e.maximum(_MIN_SIDE - length, 0) / 2
    step_x, step_y = e.where(x0 > x1, step, -step), e.where(y0 > y1, step, -step)
    corners[first], corners[second] = (x0 + step_x, y0 + step_y), (x1 - step_x, y1 - step_y)
    return e.maximum(length, _MIN_SIDE)


def _fit_output(matrix: homographies.Matrix) -> tuple[homographies.Matrix, Expression, Expression]:
    """Return the matrix, height and width of an output that shows all of the source."""
    forward = homographies.invert(matrix)
    corners = (0, 0), (WIDTH, 0), (WIDTH, HEIGHT), (0, HEIGHT)
    moved = [homographies.apply(forward, *corner) for corner in corners]
    axes: list[list[Expression]] = []
    for positions in zip(*moved, strict=True):
        least = reduce(e.minimum, positions)
        axes.append([round(position - least) for position in positions])
    to_square = homographies.invert(homographies.map_square_to(list(zip(*axes, strict=True))))
    width, height = (reduce(e.maximum, axis) for axis in axes)
    return homographies.scale_output(to_square, WIDTH, HEIGHT), height, width


def _read_perspective(settings: Settings, given: InputSpec) -> d.Reading:
    corners = _draw_corners(settings.scale.draw(low=0))
    width = e.trunc(e.maximum(_measure_side(corners, 1, 0), _measure_side(corners, 2, 3)))
    height = e.trunc(e.maximum(_measure_side(corners, 2, 1), _measure_side(corners, 3, 0)))
    # The corners go to those of the input's size, although the output's size is that of the sides.
    matrix = homographies.scale_input(homographies.map_square_to(corners), 1 / WIDTH, 1 / HEIGHT)
    if settings.fit_output:
        matrix, height, width = _fit_output(matrix)
    if settings.keep_size:
        matrix = homographies.scale_input(matrix, width / WIDTH, height / HEIGHT)
        height, width = HEIGHT, WIDTH
    elif settings.fit_output:  # A tiny image can round to nothing. OpenCV then keeps its size.
        is_empty = e.minimum(height, width) < 1
        height, width = e.where(is_empty, HEIGHT, height), e.where(is_empty, WIDTH, width)
    return (homographies.warp(matrix, height, width, _read_sampling(settings, given)),)


READERS: dict[str, Reader] = {
    "ElasticTransform": _read_elastic,
    "GridDistortion": _read_grid,
    "OpticalDistortion": _read_optical,
    "Perspective": _read_perspective,
}
