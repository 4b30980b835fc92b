"""Compiled code decodes files with our decoders, and gets what its library would give or raise."""

import io
import pickle
import random

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageFile, ImageOps, PngImagePlugin
from support.torch_loading import Mapped, encode
from support.tracing import assert_equal, is_lazy, make_photo, read_summary
from torchvision import io as tv_io

from ffcv_bridge import compile

JPEG = encode(quality=90)
PNG = encode(format="PNG")
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def orient(orientation, format="JPEG"):
    exif = Image.Exif()
    exif[274] = orientation
    return encode(format=format, exif=exif)


def make_text(keyword):
    (text := PngImagePlugin.PngInfo()).add_text(keyword, "1")
    return text


def damage(file, seed):
    chance, content = random.Random(seed), bytearray(file)
    content[chance.randrange(len(file))] = chance.choice([0, 255, chance.randrange(256)])
    return bytes(content)


FILES = {
    "jpeg": JPEG,
    "4:4:4": encode(subsampling=0),
    "restarts": encode(restart_marker_blocks=3),
    "one pixel": encode(make_photo(1, 1)),
    "progressive": encode(progressive=True),
    "grey": encode(make_photo(mode="L")),
    "cmyk": encode(make_photo(mode="CMYK")),
    "truncated": JPEG[: len(JPEG) * 3 // 4],
    "no end": JPEG[:-2],
    "trailing bytes": JPEG + b"more",
    "padded markers": JPEG[:2] + b"\xff\xff" + orient(6)[2:],
    **{f"orientation {number}": orient(number) for number in range(10)},
    "restart in the header": JPEG[:2] + b"\xff\xd0" + orient(6)[2:],
    "TEM in the header": JPEG[:2] + b"\xff\x01" + orient(6)[2:],
    "png": PNG,
    "turned png": orient(6, "PNG"),
    **{
        f"png {mode}": encode(make_photo(mode=mode), "PNG")
        for mode in ("L", "P", "RGBA", "1", "LA")
    },
    "16-bit png": encode(Image.fromarray(np.array(make_photo(mode="L"), np.uint16) * 199), "PNG"),
    "png with a profile": encode(format="PNG", icc_profile=SRGB),
    "png with a transparent colour": encode(
        format="PNG", transparency=make_photo().getpixel((0, 0))
    ),
    "animated png": encode(format="PNG", save_all=True, append_images=[make_photo().rotate(9)]),
    "png that says interlace": encode(format="PNG", pnginfo=make_text("interlace")),
    "transparent png": encode(make_photo(mode="P"), "PNG", transparency=3),
    "truncated png": PNG[:-100],
    "bmp": encode(format="BMP"),
    "text": b"no image at all",
}


def trace(read, file):
    """Return the result of each step of a generator function, up to its exception."""
    results = []
    try:
        results.extend(read(file))
    except Exception as error:
        results.append((type(error), str(error).partition(" at 0x")[0]))
    return results


def assert_alike(read, file):
    dataset = Mapped([file], lambda file: trace(read, file))
    assert_equal(compile(dataset)[0], dataset[0])


def read_with_pillow(path):
    with open(path, "rb") as file:
        image = Image.open(file)
        yield image.size, image.mode, image.getexif().get(274)
        rgb = image.convert("RGB")
    yield rgb.resize((20, 30))
    yield ImageOps.exif_transpose(image)
    yield np.array(image), image.info, image.format, image.fp, image.getpalette()


def read_with_opencv(path):
    for flags in (1, -1, 0, 2, 17, 129, 256):
        yield cv2.imread(str(path), flags)
        yield cv2.imdecode(np.fromfile(path, np.uint8), flags)
    yield cv2.imread(filename=str(path))


def read_with_torchvision(path):
    for mode in (tv_io.ImageReadMode.RGB, tv_io.ImageReadMode.UNCHANGED, tv_io.ImageReadMode.GRAY):
        yield (image := tv_io.read_image(str(path), mode))
        yield image.stride()
    yield tv_io.read_image(str(path), apply_exif_orientation=True)
    yield tv_io.decode_jpeg(tv_io.read_file(str(path)))


READERS = pytest.mark.parametrize(
    "read", [read_with_pillow, read_with_opencv, read_with_torchvision]
)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@READERS
@pytest.mark.parametrize("file", FILES.values(), ids=FILES)
def test_each_call_gives_the_librarys_result_or_exception(read, file, tmp_path):
    (tmp_path / "file").write_bytes(file)

    assert_alike(read, tmp_path / "file")


@pytest.mark.parametrize("read", [read_with_pillow, read_with_opencv])
@pytest.mark.parametrize("file", [JPEG, PNG], ids=["jpeg", "png"])
def test_damaged_files_do_too(read, file, tmp_path):
    for seed in range(100):
        (tmp_path / "file").write_bytes(damage(file, seed))
        assert_alike(read, tmp_path / "file")


@READERS
def test_a_missing_file_does_too(read, tmp_path):
    assert_alike(read, tmp_path / "missing")


def test_pillow_may_be_told_to_load_truncated_files(tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    (tmp_path / "file").write_bytes(FILES["truncated"])

    assert_alike(read_with_pillow, tmp_path / "file")


def close_early(image):
    image.fp.close()
    return image.convert("RGB")


def change_pixels(image):
    crop, pixels = image.crop((0, 0, 9, 9)), image.load()
    pixels[1, 2] = pixels[30, 20]
    return crop, image.copy()


USES = {
    "draft": lambda it: (it.draft("RGB", (20, 20)), it.copy()),
    "late draft": lambda it: (it.load() and None, it.draft("RGB", (20, 20)), it.copy()),
    "thumbnail": lambda it: (it.load() and None, it.thumbnail((20, 20)), it.copy()),
    "closed": lambda it: (it.load() and None, it.close(), it.copy()),
    "file closed": close_early,
    "pixel access": change_pixels,
    "pickled": lambda it: np.array(pickle.loads(pickle.dumps(it))),
    "saved": lambda it: (it.load() and None, encode(it, it.format, quality="keep")),
    "text": lambda it: (it.load() and None, it.text),
    "pasted on": lambda it: (it.paste((1, 2, 3), (0, 0, 9, 9)), it.copy()),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("file", [JPEG, PNG], ids=["jpeg", "png"])
def test_an_opened_file_behaves_as_ever(use, file):
    assert_alike(lambda file: [use(Image.open(io.BytesIO(file)))], file)


def test_a_jpeg_stays_lazy_and_its_file_is_closed(tmp_path):
    def load(path):
        image = Image.open(path)
        file = image.fp
        image.load()
        image.getexif()
        return file.closed, is_lazy(ImageOps.exif_transpose(image).convert("RGB"))

    (tmp_path / "file").write_bytes(orient(6))

    assert compile(Mapped([tmp_path / "file"], load))[0] == (True, True)


DECODERS = {
    "Pillow": lambda it: Image.open(io.BytesIO(it)).load(),
    "OpenCV": lambda it: cv2.imdecode(np.frombuffer(it, np.uint8), cv2.IMREAD_COLOR),
    "torchvision": lambda it: tv_io.decode_image(torch.from_numpy(np.array(bytearray(it)))),
}


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("file", ["jpeg", "png", "progressive"])
def test_explain_tells_whose_decoder_ran(name, file):
    compiled, _ = read_summary(compile(Mapped([FILES[file]], DECODERS[name])).explain())

    assert compiled == (set() if file == "progressive" else {f"decoding in {name}"})


@pytest.mark.parametrize("file", ["16-bit png", "png 1", "png with a profile", "transparent png"])
def test_pillow_gets_our_decoder_for_pngs_that_libpng_treats_specially(file):
    compiled, _ = read_summary(compile(Mapped([FILES[file]], DECODERS["Pillow"])).explain())

    assert compiled == {"decoding in Pillow"}


def test_replaced_functions_stay_replaced(monkeypatch):
    original = Image.open
    monkeypatch.setattr(Image, "open", lambda file: original(file).convert("L"))
    monkeypatch.setattr(cv2, "imread", lambda path: "own")
    dataset = Mapped([JPEG], lambda it: (Image.open(io.BytesIO(it)).mode, cv2.imread("x")))

    assert compile(dataset)[0] == ("L", "own")


def test_opencvs_functions_are_its_own_again_afterwards():
    imread = cv2.imread

    compile(Mapped([JPEG], DECODERS["OpenCV"]))[0]

    assert cv2.imread is imread


def test_a_file_that_was_given_to_compiled_code_is_plain_outside():
    image = Image.open(io.BytesIO(JPEG))
    compile(lambda it: it.resize((9, 9)))(image)

    assert not is_lazy(image.resize((9, 9)))
