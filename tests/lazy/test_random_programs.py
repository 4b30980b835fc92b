"""Random programs give the same results on a lazy image as on a real one."""

import copy
import pickle
import random

import numpy as np
import pytest
import torchvision.transforms as T
import torchvision.transforms.functional as F
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from support.loading import load_only
from support.tracing import assert_equal, make_photo, read_summary
from torchvision.transforms.v2 import functional as F2

from ffcv_bridge import compile

FILTERS, AFFINE = list(Image.Resampling), Image.Transform.AFFINE
HELD = [T.CenterCrop(1), T.Resize(21), T.RandomVerticalFlip(1), T.Grayscale(), T.RandomEqualize(1)]


def draw_size(r):
    return r.randint(1, 70), r.randint(1, 70)


def draw_region(image, r):
    (left, right), (top, bottom) = (sorted(r.uniform(0, n) for _ in "ab") for n in image.size)
    return left, top, right, bottom


def draw_box(image, r):
    left, top = r.randint(-4, image.width - 1), r.randint(-4, image.height - 1)
    return left, top, left + r.randint(1, 50), top + r.randint(1, 50)


def draw_matrix(r):
    return [r.uniform(-0.4, 0.4) * (9 if n % 3 == 2 else 1) + (n % 4 == 0) for n in range(6)]


def draw_table(image, r):
    return [r.randrange(256) for _ in range(256 * len(image.getbands()))]


# Each takes an image and a generator. These are compiled, and exact.
RECORDED = {
    "crop": lambda it, r: it.crop(draw_box(it, r)),
    "crop-floats": lambda it, r: it.crop([n + 0.4 for n in draw_box(it, r)]),
    "resize": lambda it, r: it.resize(draw_size(r), r.choice(FILTERS)),
    "resize-one-side": lambda it, r: it.resize((it.width, r.randint(1, 90)), r.choice(FILTERS)),
    "resize-region": lambda it, r: it.resize(draw_size(r), r.choice(FILTERS), draw_region(it, r)),
    "transpose": lambda it, r: it.transpose(r.choice(list(Image.Transpose))),
    "rotate": lambda it, r: it.rotate(r.choice([90, 180, r.uniform(-50, 50)]), 0, r.random() < 0.5),
    "affine": lambda it, r: it.transform(draw_size(r), AFFINE, draw_matrix(r), fillcolor="teal"),
    "convert": lambda it, r: it.convert(r.choice(["L", "RGB"])),
    "table": lambda it, r: it.point(draw_table(it, r)),
    "function": lambda it, r: it.point(lambda value: value * 1.3 - 20),
    "copy": lambda it, r: it.copy(),
    "blur": lambda it, r: it.filter(ImageFilter.GaussianBlur(r.uniform(0, 5))),
    "solarize": lambda it, r: ImageOps.solarize(it, r.uniform(0, 256)),
    "posterize": lambda it, r: ImageOps.posterize(it, r.randint(1, 8)),
    "invert": lambda it, r: ImageOps.invert(it),
    "mirror": lambda it, r: ImageOps.mirror(it),
    "flip": lambda it, r: ImageOps.flip(it),
    "autocontrast": lambda it, r: ImageOps.autocontrast(it),
    "equalize": lambda it, r: ImageOps.equalize(it),
    "expand": lambda it, r: ImageOps.expand(it, (r.randint(0, 5), 2), "orange"),
    "fit": lambda it, r: ImageOps.fit(it, draw_size(r), centering=(r.random(), 0.5)),
    "brightness": lambda it, r: ImageEnhance.Brightness(it).enhance(r.uniform(0, 2)),
    "contrast": lambda it, r: ImageEnhance.Contrast(it).enhance(r.uniform(0, 2)),
    "colour": lambda it, r: ImageEnhance.Color(it).enhance(r.uniform(0, 2)),
    "F.resized_crop": lambda it, r: F.resized_crop(it, 1, 2, 20, 17, list(draw_size(r))),
    "F.center_crop": lambda it, r: F.center_crop(it, r.randint(1, min(it.size))),
    "F.hflip": lambda it, r: F.hflip(it),
    "F.pad": lambda it, r: F.pad(it, r.sample(range(5), r.choice([1, 2, 4])), 9),
    "F2.pad": lambda it, r: F2.pad(it, [r.randint(0, 4)]),
    "F.affine": lambda it, r: F.affine(it, r.uniform(-30, 30), [2, 1], 1.1, [4.0]),
    "F.adjust_contrast": lambda it, r: F.adjust_contrast(it, r.uniform(0, 2)),
    "F.solarize": lambda it, r: F.solarize(it, r.randint(0, 255)),
    "F2.resize": lambda it, r: F2.resize(it, [r.randint(1, 50)]),
    "F2.rotate": lambda it, r: F2.rotate(it, r.uniform(-30, 30)),
    "F2.adjust_brightness": lambda it, r: F2.adjust_brightness(it, r.uniform(0, 2)),
    "F2.equalize": lambda it, r: F2.equalize(it),
}
# These are within 1/255. A later step could amplify that, so they end a program.
INEXACT = {
    "rotate-bilinear": lambda it, r: it.rotate(r.uniform(-90, 90), Image.Resampling.BILINEAR),
    "affine-bicubic": lambda it, r: it.transform(it.size, AFFINE, draw_matrix(r), Image.BICUBIC),
    "sharpness": lambda it, r: ImageEnhance.Sharpness(it).enhance(r.uniform(0, 2)),
    "F.adjust_hue": lambda it, r: F.adjust_hue(it, r.uniform(-0.5, 0.5)),
}
CONVERSIONS = {
    "to_tensor": lambda it, r: F.to_tensor(it),
    "pil_to_tensor": lambda it, r: F.pil_to_tensor(it),
    "normalize": lambda it, r: F.normalize(F.to_tensor(it), [0.4], [0.3]),
}


def paste(image, r):
    image.paste(image.crop((0, 0, 5, 4)), (r.randint(0, 9), 1))
    return image


def scribble(image, r):
    ImageDraw.Draw(image).line((0, 0, r.randint(1, 40), 20), "white")
    return image


def shrink(image, r):
    image.thumbnail(draw_size(r))
    return image


def set_pixel(image, r):
    image.putpixel((0, 0), (r.randrange(256),) * len(image.getbands()))
    return image


def set_info(image, r):
    image.info[r.choice(["dpi", "comment"])] = r.randint(1, 9)
    return image


def change_array(image, r):
    array = np.array(image)
    result = Image.fromarray(array)
    array[:2] = 0
    return result.copy()


OTHERS = [
    *(paste, scribble, shrink, set_pixel, set_info, change_array),
    lambda it, r: r.choice(HELD)(it),
    lambda it, r: ImageOps.mirror(it) if np.asarray(it).sum() % 2 else it,
    lambda it, r: it.rotate(90, expand=True) if it.width > it.height else it,
    lambda it, r: ImageOps.flip(it) if type(it) is Image.Image else None,
    lambda it, r: it.convert("P").resize(draw_size(r)).convert("RGB"),
    lambda it, r: it.convert("RGBA").crop(draw_box(it, r)).convert("RGB"),
    lambda it, r: r.choice([copy.copy, copy.deepcopy])(it),
    lambda it, r: pickle.loads(pickle.dumps(it)),
    lambda it, r: it.filter(ImageFilter.MedianFilter()),
    lambda it, r: Image.blend(it, ImageOps.invert(it), 0.3),
    lambda it, r: it.split()[-1],
    lambda it, r: F.to_pil_image(F.pil_to_tensor(it).flip(-1)),
]
STEPS, ENDS = [*RECORDED.values(), *OTHERS], list(CONVERSIONS.values())


def run_program(image, seed):
    """Each step takes any earlier image, so images are shared, and changed after they were used."""
    r, images = random.Random(seed), [image]
    for _ in range(r.randint(2, 9)):
        images.append(r.choice(STEPS)(r.choice(images[-3:]), r))
    kept = r.sample(images, r.randint(1, 3))
    return [r.choice(ENDS)(each, r) if r.random() < 0.3 else each for each in kept]


@pytest.mark.parametrize("first", range(0, 1200, 300))
def test_a_random_program_gives_the_same_results(first):
    compiled = compile(run_program)
    for seed in range(first, first + 300):
        mode = "L" if seed % 5 == 0 else "RGB"
        expected = run_program(make_photo(mode=mode), seed)
        try:
            assert_equal(compiled(make_photo(mode=mode), seed), expected)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error


def summarise_programs(image):
    """A result of one shape, whatever the programs return."""
    seed = image.width * 1000 + image.height
    results = [each for n in range(6) for each in run_program(image.copy(), seed + 7919 * n)]
    values = np.concatenate([np.asarray(each, np.float64).ravel() for each in results])
    return np.array([len(values), values @ np.arange(len(values))])


def test_random_programs_on_stored_images_give_the_same_results(data):
    with load_only(data.mixed.path, {"image": [summarise_programs]}, 16) as loader:
        ((actual,),) = loader

    expected = [summarise_programs(Image.fromarray(each)) for each in data.mixed.images]
    np.testing.assert_allclose(actual, expected, rtol=1e-13)


@pytest.mark.parametrize("name", [*RECORDED, *INEXACT, *CONVERSIONS])
def test_a_step_is_compiled_and_within_the_parity_table(name):
    step = (RECORDED | INEXACT | CONVERSIONS)[name]

    def code(image, seed):
        return step(ImageOps.solarize(image, 250), random.Random(seed))  # It is lazy by then.

    compiled = compile(code)
    for seed in range(24):
        image = make_photo(*draw_size(random.Random(seed + 99)), "RGB" if seed % 3 else "L")
        assert_equal(compiled(image, seed), code(image, seed), int(name in INEXACT))

    recorded, forcing = read_summary(compiled.explain())
    assert len(recorded) > (name != "solarize")
    assert not forcing or name == "resize-one-side"  # Pillow skips a pass, for some filters.
