"""Code cannot tell a lazy image from a real one."""

import io
import pickle
import random

import numpy as np
import pytest
import torchvision.transforms as T
import torchvision.transforms.functional as F
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps, ImageStat
from support.tracing import assert_equal, assert_invisible, make_photo, read_summary

from ffcv_bridge import compile
from ffcv_bridge.lazy import programs


def on_lazy(code):
    """Cheap steps on a real image go straight to Pillow, so start with one that is recorded."""
    return lambda image: code(image.resize((50, 40)))


CHANGES = {
    "paste": lambda image: image.paste((255, 0, 0), (0, 0, 30, 30)),
    "draw": lambda image: ImageDraw.Draw(image).ellipse((0, 0, 30, 30), "blue"),
    "thumbnail": lambda image: image.thumbnail((12, 12)),
    "access": lambda image: image.load().__setitem__((3, 3), (1, 2, 3)),
    "putalpha": lambda image: image.putalpha(7),
    "frombytes": lambda image: image.frombytes(bytes(image.width * image.height * 3)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("changed", [0, 1], ids=["the image", "its crop"])
def test_a_change_in_place_reaches_no_other_image(change, changed):
    def code(image):
        both = image, image.crop((2, 2, 20, 20))
        blurred = both[1].filter(ImageFilter.GaussianBlur(1))
        change(both[changed])
        return *both, blurred, both[changed].rotate(180)

    assert_invisible(on_lazy(code))
    assert_invisible(code)


def test_the_callers_image_sees_a_change_in_place():
    image = make_photo()

    compile(lambda it: it.paste((1, 2, 3), (0, 0, 2, 2)))(image)

    assert image.getpixel((1, 1)) == (1, 2, 3)


def test_arguments_can_be_changed_after_the_call():
    def code(image):
        box, size, table = [1, 2, 30, 31], [20, 25], list(range(255, -1, -1)) * 3
        matrix, blur = [1, 0.1, 0, 0, 1, 2], ImageFilter.GaussianBlur(1.5)
        result = image.crop(box).resize(size).point(table).filter(blur)
        result = result.transform(tuple(size), Image.Transform.AFFINE, matrix)
        box[2], size[0], table[:], matrix[1], blur.radius = 9, 3, [0] * 768, 0.9, 4
        return result

    assert_invisible(on_lazy(code))


def test_an_enhancer_keeps_the_degenerate_image_of_its_time():
    def code(image):
        enhancer = ImageEnhance.Contrast(image)
        before = enhancer.enhance(0.5)
        image.paste((255, 255, 255), (0, 0, 40, 30))
        return before, enhancer.enhance(0.5), isinstance(enhancer, ImageEnhance.Contrast)

    assert_invisible(on_lazy(code))


QUESTIONS = {
    "type": lambda it: (type(it) is Image.Image, type(it).__name__, it.__class__ is Image.Image),
    "dispatch": lambda it: ({Image.Image: 1}[type(it)], isinstance(it, np.ndarray)),
    "attributes": lambda it: (it.size, it.mode, it.format, it.palette, hasattr(it, "shape")),
    "bands": lambda it: (it.getbands(), F.get_dimensions(it), it.readonly),
    "pixels": lambda it: (it.getpixel((3, 4)), it.getextrema(), it.histogram(), it.tobytes()),
    "statistics": lambda it: ImageStat.Stat(it).mean,
    "equality": lambda it: (it == it.copy(), it == ImageOps.invert(it), it.copy() is it),
    "arrays": lambda it: (np.array(it), np.asarray(it).flags.writeable, np.float32(it)),
    "text": lambda it: repr(it).split(" at ")[0],
    "saving": lambda it: (it.save(file := io.BytesIO(), "PNG"), file.getvalue()),
    "pickling": lambda it: pickle.loads(pickle.dumps([it, it.rotate(5)])),
}


@pytest.mark.parametrize("ask", QUESTIONS.values(), ids=QUESTIONS)
def test_it_answers_like_a_real_image(ask):
    assert_invisible(on_lazy(ask))


def test_a_rare_branch_is_taken():
    def code(image):
        return ImageOps.invert(image) if random.random() < 0.003 else image.resize((9, 9))

    def list_sizes(function):
        random.seed(1)
        return [function(image).size for image in [make_photo()] * 1000]

    assert list_sizes(compile(code)) == list_sizes(code)
    assert len(set(list_sizes(code))) == 2


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "CMYK", "I", "F"])
@pytest.mark.parametrize("info", [{}, {"dpi": (72, 72)}, {"transparency": 0}], ids=str)
def test_mode_palette_and_info_are_kept(mode, info):
    def make_image():
        image = make_photo(mode=mode)
        image.info.update(info if mode in ("L", "P") or "dpi" in info else {})
        return image

    resize = T.Resize(20)

    def code(image):
        small = image.resize((30, 30)).transpose(Image.Transpose.ROTATE_90)
        small.info["own"] = 1
        return image, small, small.rotate(9), small.convert("RGB"), resize(image)

    assert_invisible(code, make_image)


def test_a_kept_image_stays_right():
    kept = []

    def code(image):
        kept.append(image.resize((20, 20)))
        return 0

    compiled, images = compile(code), [make_photo(width) for width in (30, 40, 50)]
    expected = [image.resize((20, 20)) for image in images]
    for image in images:
        compiled(image)
        image.paste((0, 0, 0), (0, 0, 30, 30))

    assert [each.tobytes() for each in kept] == [each.tobytes() for each in expected]


BAD_CALLS = {
    "crop": lambda it: it.crop((9, 9, 2, 2)),
    "crop-text": lambda it: it.crop("abcd"),
    "resize-negative": lambda it: it.resize((-1, 4)),
    "resize-floats": lambda it: it.resize((4.5, 4)),
    "resize-filter": lambda it: it.resize((4, 4), 99),
    "resize-box": lambda it: it.resize((4, 4), box=(0, 0, 500, 500)),
    "resize-keyword": lambda it: it.resize((4, 4), colour=1),
    "transpose": lambda it: it.transpose(42),
    "rotate": lambda it: it.rotate(5, Image.Resampling.LANCZOS),
    "transform": lambda it: it.transform((4, 4), Image.Transform.AFFINE),
    "convert": lambda it: it.convert("XYZ"),
    "point": lambda it: it.point([1, 2, 3]),
    "filter": lambda it: it.filter("blur"),
    "blur": lambda it: it.filter(ImageFilter.GaussianBlur("wide")),
    "posterize": lambda it: ImageOps.posterize(it, 9),
    "expand": lambda it: ImageOps.expand(it, 2, "no colour"),
    "enhance": lambda it: ImageEnhance.Color(it).enhance("much"),
    "hue": lambda it: F.adjust_hue(it, 0.7),
    "normalize": lambda it: F.normalize(F.to_tensor(it), [0.5], [0]),
    "normalize-image": lambda it: F.normalize(it, [0.5], [1]),
    "attribute": lambda it: it.shape,
    "large-crop": lambda it, crop=T.RandomCrop(99): crop(it),  # noqa: B008
    "wrong-type": lambda it, normalize=T.Normalize(0, 1): normalize(it),  # noqa: B008
}


@pytest.mark.parametrize("call", BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_raises_the_librarys_error_at_once(call):
    def code(image):
        with pytest.raises(Exception) as raised:  # noqa: PT011
            call(image)
        return raised.type, str(raised.value)

    assert_invisible(on_lazy(code))


def test_the_call_that_needs_pixels_is_named():
    compiled = assert_invisible(on_lazy(lambda it: it.filter(ImageFilter.SMOOTH).size))

    assert read_summary(compiled.explain()) == [{"Image.resize"}, {"Image.filter"}]


def test_a_long_sequence_of_steps_is_right():
    def code(image):
        for number in range(200):
            image = ImageOps.solarize(image, 255 - number % 7).transpose(number % 7)
        return image

    assert_invisible(code)


def test_numbers_need_no_new_programs_and_the_cache_is_bounded(monkeypatch):
    def count(prefix):
        return 1 + sum(map(count, prefix._children.values()))

    def blur(image):
        radius, left = random.uniform(0.1, 2), random.randint(0, 9)
        return image.filter(ImageFilter.GaussianBlur(radius)).crop((left, 0, 30, 30))

    def shuffle(image, seed):
        for way in random.Random(seed).choices(list(Image.Transpose), k=6):
            image = ImageOps.invert(image).transpose(way)
        return image

    find_root = lambda: programs.find_root(programs.PixelFormat(3))  # noqa: E731
    programs.find_root.cache_clear()
    for function in [compile(blur)] * 50:
        function(make_photo())
    assert count(find_root()) <= 4

    monkeypatch.setattr(programs, "MAX_PREFIXES", 100)
    for seed, function in enumerate([compile(shuffle)] * 100):
        assert_equal(function(make_photo(), seed), shuffle(make_photo(), seed))
        assert count(find_root()) <= 100
