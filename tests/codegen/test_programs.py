"""Programs on single images: run-time arguments, look-up tables anywhere, and new kernels."""

import threading

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps

from ffcv_bridge.adapters.shapes import pad, place_anywhere
from ffcv_bridge.compiler.codegen.builder import ProgramBuilder
from ffcv_bridge.compiler.codegen.executable import SourceImage
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import Value
from ffcv_bridge.compiler.kernels.colour.pixels import f32, map_values
from ffcv_bridge.compiler.kernels.lowering import PixelFormat, implements
from ffcv_bridge.compiler.kernels.vm.jit import Element, inlined, kernel
from ffcv_bridge.utils.errors import TransformError

IMAGE = np.random.default_rng(0).integers(0, 256, (37, 53, 3), np.uint8)
INVERT = d.LookUpTable(lambda image: 255 - image)
TO_UNIT = d.LookUpTable(lambda image: image / 255)
TO_FLOAT16 = d.LookUpTable(lambda image: image.half())


def build(*reading, layout="array"):
    return ProgramBuilder.start(PixelFormat(3)).add(reading, "Step").finish(layout)


def run_with(program, *arguments):
    source = SourceImage(IMAGE, IMAGE.shape[:2], PixelFormat(3))
    memory = np.zeros_like(IMAGE)
    program.run_one(source, memory.ctypes.data, np.array(arguments, float).tobytes())
    return memory


def test_a_program_runs_on_one_image_and_starts_no_thread():
    threads = threading.active_count()

    result = build(d.Flip(False), TO_UNIT, layout="tensor").apply(IMAGE)

    assert result.is_contiguous()
    assert result.equal(torch.from_numpy(IMAGE).flip(1).permute(2, 0, 1) / 255)
    assert threading.active_count() == threads


def test_draws_follow_from_the_key():
    program = build(d.Crop(place_anywhere(8, 8)))

    crops = [program.apply(IMAGE, key).tobytes() for key in (1, 2, 1)]

    assert crops[0] == crops[2] != crops[1]


@pytest.mark.parametrize(
    ("box", "radius"), [((3, 5, 40, 30), 1.37), ((0, 9, 7, 37), 0), ((1, 1, 2, 2), 9)]
)
def test_one_program_serves_any_arguments(box, radius):
    left, top, right, bottom, sigma = map(e.argument, range(5))
    program = build(d.Crop(d.Box(bottom - top, right - left, top, left)), d.BoxBlur(sigma))

    actual = run_with(program, *box, radius)

    expected = Image.fromarray(IMAGE).crop(box).filter(ImageFilter.GaussianBlur(radius))
    assert actual.tobytes() == expected.tobytes().ljust(actual.nbytes, b"\0")


@pytest.mark.parametrize("sigma", [0, -3])
def test_a_gaussian_blur_with_no_width_changes_nothing(sigma):
    program = build(d.GaussianBlur(e.argument(0), 5, 5))

    np.testing.assert_array_equal(run_with(program, sigma), IMAGE)


@pytest.mark.parametrize("image", [IMAGE[..., :1], IMAGE[..., 0], IMAGE.astype("f"), IMAGE[:0]])
def test_another_kind_of_image_is_refused(image):
    with pytest.raises(ValueError, match="uint8 HWC images with 3 channels"):
        build(d.Flip(True)).apply(image)


def test_a_crop_that_does_not_fit_names_its_step():
    with pytest.raises(TransformError, match="Step: the image is smaller than the crop"):
        build(d.Crop(d.Box(99, 99, 0, 0))).apply(IMAGE)


@pytest.mark.parametrize("count", [1, 2, 7, 3000])
def test_a_pick_among_any_number_of_values_takes_the_one_at_its_quantile(count):
    program = build(d.Crop(d.Box(1, e.pick(range(1, count + 1)), 0, 0), d.Border()))

    for quantile in (1e-9, 0.3001, 0.7001, 1 - 1e-9):
        assert program.apply(IMAGE, quantile=quantile).shape[1] == 1 + int(quantile * count)
    assert str(program).count("where(") == count - 1


def test_a_nan_in_an_image_is_not_taken_for_a_lack_of_memory():
    builder = ProgramBuilder.start(PixelFormat(1, torch.float32))
    program = builder.add((d.Scale(1, 0.5, is_relative=True),)).finish()

    assert np.isnan(program.apply(np.full((2, 2, 1), np.nan, np.float32))).all()


def test_a_table_works_between_other_descriptions():
    resize = d.Resize(20, 30, d.Resampling("bilinear", "pillow"))
    program = build(d.Solarize(100), INVERT, pad(2, 2, 2, 2, d.Border()), resize, INVERT)

    inverted = ImageOps.invert(ImageOps.solarize(Image.fromarray(IMAGE), 100))
    expected = ImageOps.invert(ImageOps.expand(inverted, 2).resize((30, 20), Image.BILINEAR))
    np.testing.assert_array_equal(program.apply(IMAGE), expected)


def test_a_table_works_inside_a_choice():
    program = build(d.Choice.evenly([[INVERT], [d.Flip(True)], []]), TO_FLOAT16)

    results = [program.apply(IMAGE, quantile=quantile) for quantile in (0.1, 0.5, 0.9)]

    assert results[0].dtype == np.float16
    np.testing.assert_array_equal(results, [255 - IMAGE, IMAGE[::-1], IMAGE])


def test_tables_and_flips_make_one_pass_over_the_result():
    program = build(INVERT, d.Flip(False), TO_FLOAT16)

    names = [instruction.kernel.function.__name__ for instruction in program.program.instructions]
    assert names == ["flip", "place_viewport", "open_result", "store_through_table"]


@pytest.mark.parametrize(
    ("reading", "reason"),
    [
        (d.sometimes(0.5, TO_UNIT), "only some of its draws change the type"),
        ((TO_FLOAT16, d.Solarize()), "its input is float16"),
        ((TO_UNIT, d.Solarize(), INVERT), "only for uint8 values and look-up tables"),
    ],
)
def test_a_table_is_declined_where_kernels_cannot_follow(reading, reason):
    with pytest.raises(d.Declined, match=reason):
        build(*reading)


class Cap(d.SameShape):
    limit: Value


@inlined
def cap_value(value, element, limit):
    return min(value, limit)


@implements(Cap)
@kernel(touches_pixels=True, element=Element)
def cap(frame, settings):
    map_values(frame, settings.element, cap_value, f32(frame.values[0]))


def test_a_new_kernel_needs_only_a_description_and_its_own_file():
    program = build(d.Flip(True), Cap(e.argument(0) * 2))

    np.testing.assert_array_equal(run_with(program, 50), IMAGE[::-1].clip(0, 100))
    assert "evaluate(argument(0) * 2)\n  3  cap(element=uint8)" in str(program)
