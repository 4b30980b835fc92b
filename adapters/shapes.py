"""Builds the geometric descriptions that several libraries' readers share."""

from ffcv_bridge.adapters.settings import POSITIVE, Setting, Settings
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, Expression, Value

Pair = tuple[Value, Value]  # x, then y.
Range = tuple[float, float]

MIDDLE = WIDTH / 2, HEIGHT / 2
# The symmetries of a square, by albumentations' names and in the order that it draws from.
ROTATIONS: dict[str, d.Reading] = {
    "e": (),
    "r90": (d.Warp(WIDTH, HEIGHT, (0, -1, WIDTH, 1, 0, 0)),),
    "r180": (d.Flip(False), d.Flip(True)),
    "r270": (d.Warp(WIDTH, HEIGHT, (0, 1, 0, -1, 0, HEIGHT)),),
}
SYMMETRIES: dict[str, d.Reading] = ROTATIONS | {
    "v": (d.Flip(True),),
    "hvt": (d.Warp(WIDTH, HEIGHT, (0, -1, WIDTH, -1, 0, HEIGHT)),),
    "h": (d.Flip(False),),
    "t": (d.Warp(WIDTH, HEIGHT, (0, 1, 0, 1, 0, 0)),),
}


def pad(top: Value, bottom: Value, left: Value, right: Value, border: d.Border) -> d.Crop:
    return d.Crop(d.Box(HEIGHT + top + bottom, WIDTH + left + right, -top, -left), border)


def place_in_middle(height: Value, width: Value) -> d.Box:
    return d.Box(height, width, (HEIGHT - height) // 2, (WIDTH - width) // 2)


def place_anywhere(height: Value, width: Value, fits: Value = True) -> d.Box:
    return d.Box(height, width, e.integer(0, HEIGHT - height), e.integer(0, WIDTH - width), fits)


def crop_or_pad_center(height: int, width: int, border: d.Border) -> d.Crop:
    """Centre crop as in torchvision: a small image is padded, with any odd pixel at the end."""

    def center(excess: Expression) -> Expression:
        return e.where(excess < 0, e.trunc(excess / 2), round(excess / 2))

    return d.Crop(d.Box(height, width, center(HEIGHT - height), center(WIDTH - width)), border)


def read_window(settings: Settings) -> tuple[Range, Range]:
    """Return the ranges of a random box's share of the area, and of its aspect ratio."""
    return settings.scale.range(low=0), settings.ratio.range(POSITIVE)


def draw_erased_box(scale: Range, ratio: Range) -> d.Box:
    """The box that random erasing paints. `ratio` is height over width."""
    area = e.uniform(*scale) * HEIGHT * WIDTH
    aspect = e.log_uniform(*ratio)
    height, width = round(e.sqrt(area * aspect)), round(e.sqrt(area / aspect))
    return place_anywhere(height, width, (height < HEIGHT) * (width < WIDTH))


def find_longer_side(shorter: Value) -> Expression:
    """The longer side's length, truncated, when the shorter one is resized to `shorter`."""
    return e.trunc(shorter * e.maximum(HEIGHT, WIDTH) / e.minimum(HEIGHT, WIDTH))


def orient(shorter: Value, longer: Value) -> tuple[Expression, Expression]:
    """Return these sides as the height and width of an image that lies as the input does."""
    is_wide = WIDTH > HEIGHT
    return e.where(is_wide, shorter, longer), e.where(is_wide, longer, shorter)


def warp(
    sampling: d.Sampling,
    inverse: tuple[Value, Value, Value, Value] = (1, 0, 0, 1),
    center: Pair = MIDDLE,
    shift: Pair = (0, 0),
    size: Pair = (WIDTH, HEIGHT),
) -> d.Warp:
    """Transform about `center`, then `shift`. `inverse` is the inverse of the 2 x 2 matrix."""
    xx, xy, yx, yy = inverse
    x, y = center[0] + shift[0], center[1] + shift[1]
    matrix = xx, xy, center[0] - xx * x - xy * y, yx, yy, center[1] - yx * x - yy * y
    return d.Warp(size[1], size[0], matrix, **vars(sampling))


def invert_rotation(degrees: Value) -> tuple[Expression, Expression, Expression, Expression]:
    """The inverse matrix of a counter-clockwise rotation."""
    cosine, sine = e.cos(degrees), e.sin(degrees)
    return cosine, -sine, sine, cosine


def warp_as_op(name: str, amount: Value, sampling: d.Sampling) -> d.Warp:
    """A geometric op of the AutoAugment family. `amount` is in degrees, a slope, or in pixels."""
    match name:
        case "Rotate":
            return warp(sampling, invert_rotation(amount))
        case "ShearX" | "ShearY":
            inverse = (1, amount, 0, 1) if name == "ShearX" else (1, 0, amount, 1)
            return warp(sampling, inverse, center=(0, 0))
        case "TranslateX" | "TranslateY":
            shift = (amount, 0) if name == "TranslateX" else (0, amount)
            return warp(sampling, center=(0, 0), shift=shift)
    raise Setting("op", name).decline()
