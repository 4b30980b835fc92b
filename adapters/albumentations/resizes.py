"""Readers of albumentations' transforms that resize, some of which also crop or pad."""

from ffcv_bridge.adapters import shapes
from ffcv_bridge.adapters.albumentations.geometry import read_border, read_size
from ffcv_bridge.adapters.settings import POSITIVE, Reader, Setting, Settings
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, Expression, Value
from ffcv_bridge.compiler.ir.spec import InputSpec

_NEAREST, _LINEAR, _CUBIC, AREA = range(4)  # OpenCV's flags.
_RESAMPLINGS = {
    _NEAREST: d.Resampling("nearest", "opencv"),
    _LINEAR: d.Resampling("plain_bilinear", "opencv"),
    _CUBIC: d.Resampling("plain_bicubic", "float"),
    AREA: d.Resampling("area", "opencv"),
}
_ENLARGING_AREA = d.Resampling("plain_area", "opencv")
_LONG_SIDE = 1 << 23  # Longer than any image's. A power of two, so dividing by it is exact.


def choose_resampling(interpolation: Setting, grows: bool = False) -> d.Resampling:
    flag = interpolation.require(*_RESAMPLINGS)
    return _ENLARGING_AREA if grows and flag == AREA else _RESAMPLINGS[flag]


def resize_with(interpolation: Setting, height: Value, width: Value) -> d.Reading:
    """Describe `cv2.resize`."""
    usual = (d.Resize(height, width, choose_resampling(interpolation)),)
    if interpolation.value != AREA:
        return usual
    grows = (height > HEIGHT) + (width > WIDTH)
    return (d.When(grows, (d.Resize(height, width, _ENLARGING_AREA),), usual),)


def _resize(
    settings: Settings, height: Value, width: Value, shrinks: Value | None = None
) -> d.Reading:
    usual = resize_with(settings.interpolation, height, width)
    if settings.interpolation.value == AREA or settings.get("area_for_downscale").value is None:
        return usual
    shrinks = (height < HEIGHT) + (width < WIDTH) if shrinks is None else shrinks
    return (d.When(shrinks, resize_with(Setting("interpolation", AREA), height, width), usual),)


def read_resize(settings: Settings, given: InputSpec) -> d.Reading:
    return _resize(settings, *read_size(settings))


def _read_max_size(settings: Settings, given: InputSpec) -> d.Reading:
    def scale_to(height: Setting, width: Setting) -> d.Reading:
        sides = (height, HEIGHT), (width, WIDTH)
        scales = [size.integer(low=1) / side for size, side in sides if size]
        choose = e.minimum if settings.class_name == "LongestMaxSize" else e.maximum
        scale = choose(scales[0], scales[-1])
        size = e.maximum(round(HEIGHT * scale), 1), e.maximum(round(WIDTH * scale), 1)
        return _resize(settings, *size, shrinks=scale < 1)

    if settings.max_size.value is None:
        return scale_to(*settings.max_size_hw)
    sizes = Setting("max_size", settings.max_size.integers(low=1))
    return (d.Choice.evenly(scale_to(size, size) for size in sizes),)


def _read_random_resized_crop(settings: Settings, given: InputSpec) -> d.Reading:
    return d.RandomWindow(*shapes.read_window(settings)), *read_resize(settings, given)


def _read_random_sized_crop(settings: Settings, given: InputSpec) -> d.Reading:
    height = settings.min_max_height.draw_integer(low=1)
    width = e.trunc(height * settings.w2h_ratio.number(low=0))
    box = shapes.place_anywhere(e.minimum(height, HEIGHT), e.minimum(width, WIDTH))
    return d.Crop(box), *read_resize(settings, given)


def _read_random_scale(settings: Settings, given: InputSpec) -> d.Reading:
    """In AlbumentationsX, a dict of ranges scales each axis by a draw of its own."""
    if isinstance(settings.scale_limit.value, dict):
        draws = [settings.scale_limit[axis].draw() + 1 for axis in "yx"]
    else:
        draws = [settings.scale_limit.draw() + 1] * 2
    y, x = e.variable(0), e.variable(1)
    size = e.maximum(e.trunc(HEIGHT * y), 1), e.maximum(e.trunc(WIDTH * x), 1)
    return (d.Let(tuple(draws), _resize(settings, *size, shrinks=(y < 1) + (x < 1))),)


def _read_downscale(settings: Settings, given: InputSpec) -> d.Reading:
    scale, height, width = map(e.variable, range(3))
    resampling = choose_resampling(settings.interpolation_pair["downscale"])
    # OpenCV samples by the given scale, not by the ratio of the rounded sizes. That is the corner
    # of a far larger resize, of which only the corner is ever computed.
    extent = _LONG_SIDE / scale
    size = round(height * scale), round(width * scale)
    corner = d.Resize(_LONG_SIDE, _LONG_SIDE, resampling, (0, 0, extent, extent))
    back = resize_with(settings.interpolation_pair["upscale"], height, width)
    there_and_back = corner, d.Crop(d.Box(*size, 0, 0)), *back
    reading = (d.When((size[0] < height) + (size[1] < width), there_and_back),)
    draw = e.minimum(settings.scale_range.draw(POSITIVE), 1)
    return (d.Let((draw, HEIGHT, WIDTH), reading, keeps_size=True),)


def _draw_margin(setting: Setting) -> Value:
    """A margin is a number, a range, or a list to pick from."""
    in_pixels = setting.name == "px"
    if not setting.is_sequence:
        return setting.integer() if in_pixels else setting.number()
    if len(setting.value) != 2:
        return e.pick(setting.integers() if in_pixels else setting.numbers())
    return setting.draw_integer(includes_end=False) if in_pixels else e.uniform(*setting.numbers(2))


def _draw_margins(settings: Settings) -> list[Value]:
    """Return the pixels that CropAndPad adds at the top, right, bottom and left."""
    setting = settings.percent if settings.px.value is None else settings.px
    if setting.is_sequence and len(setting.value) != 2:
        are_ranges = {len(entry.value) == 2 for entry in setting if entry.is_sequence}
        if len(setting.value) != 4 or len(are_ranges) > 1:
            raise setting.decline()
        margins = list(map(_draw_margin, setting))
    elif settings.sample_independently:
        margins = [_draw_margin(setting) for _ in range(4)]
    else:
        margins = [_draw_margin(setting)] * 4
    if setting.name == "px":
        return margins
    sides = (HEIGHT, WIDTH) * 2
    return [e.trunc(margin * side) for margin, side in zip(margins, sides, strict=True)]


def _crop_axis(side: Expression, before: Expression, after: Expression) -> tuple[Value, Value]:
    """Return the length and the start that remain, if negative margins are cropped off."""
    first, last = e.maximum(-before, 0), e.maximum(-after, 0)
    # If nothing would remain, the library gives back `side` + 1 pixels, as evenly as it can.
    excess = e.where(first + last < side, 0, side + 1)
    regained = e.minimum(e.maximum(e.ceil(excess / 2), excess - last), first)
    first, last = first - regained, e.maximum(last - (excess - regained), 0)
    return side - first - last, first


def _read_crop_and_pad(settings: Settings, given: InputSpec) -> d.Reading:
    if settings.fill.is_sequence:  # It is a range or a set to draw from.
        raise settings.fill.decline()
    top, right, bottom, left, height, width = map(e.variable, range(6))
    rows, columns = _crop_axis(HEIGHT, top, bottom), _crop_axis(WIDTH, left, right)
    padding = [e.maximum(margin, 0) for margin in (top, bottom, left, right)]
    reading = (
        d.Crop(d.Box(rows[0], columns[0], rows[1], columns[1])),
        shapes.pad(padding[0], padding[1], padding[2], padding[3], read_border(settings, given)),
        *(_resize(settings, height, width) if settings.keep_size else ()),
    )
    return (d.Let((*_draw_margins(settings), HEIGHT, WIDTH), reading, bool(settings.keep_size)),)


READERS: dict[str, Reader] = {
    "CropAndPad": _read_crop_and_pad,
    "Downscale": _read_downscale,
    "LongestMaxSize": _read_max_size,
    "RandomResizedCrop": _read_random_resized_crop,
    "RandomScale": _read_random_scale,
    "RandomSizedCrop": _read_random_sized_crop,
    "Resize": read_resize,
    "SmallestMaxSize": _read_max_size,
}
