"""The user's code gets a decoded file with the `format` and `info` that `Image.open` gives."""

import io
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torchvision.transforms as T
from ffcv import fields
from PIL import Image, ImageOps
from support.datasets import make_noise, write
from support.loading import assert_same, load_only
from support.scenes import to_file

from ffcv_bridge import Dataset, Decode, Joint, wrap
from ffcv_bridge.beton.writing.indexing import write_index

AS_LIST = wrap(list, per_sample=False)


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


def append_exif(png, orientation):
    chunk = b"eXIf" + make_exif(orientation)[6:]
    framed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return np.frombuffer(bytes(png[:-12]) + framed + bytes(png[-12:]), np.uint8)


PICTURE = Image.fromarray(make_noise(20, 30))
FILES = [
    to_file(PICTURE, "JPEG"),
    to_file(PICTURE, "JPEG", exif=make_exif(6), dpi=(30, 30)),
    to_file(PICTURE, "PNG", exif=make_exif(3)),
    append_exif(to_file(PICTURE, "PNG"), 8),
    to_file(PICTURE, "WEBP", exif=make_exif(5)),
    to_file(PICTURE, "TIFF", exif=make_exif(6)),
    to_file(PICTURE, "PNG", transparency=PICTURE.getpixel((0, 0))),
]


def open_all():
    return [Image.open(io.BytesIO(content)) for content in FILES]


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "indexed"])
def path(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("headers")
    types = {"image": fields.BytesField(), "other": fields.BytesField()}
    path = write(folder / "a.beton", [(content, content) for content in FILES], **types)
    if request.param:
        write_index(Path(shutil.copy(path, path := str(folder / "b.beton"))))
    return path


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize(
    "steps",
    [
        [ImageOps.exif_transpose],
        [T.CenterCrop((16, 18)), ImageOps.exif_transpose],
        [T.RandomApply([T.Lambda(ImageOps.exif_transpose)], 1)],
        [ImageOps.exif_transpose, T.CenterCrop((16, 18)), ImageOps.exif_transpose],
        [lambda image: image.convert("RGBA")],
    ],
)
def test_steps_act_on_the_header(path, steps, compile):
    ((images,),) = load_only(path, {"image": [Decode(), *steps, AS_LIST]}, compile=compile)

    for actual, opened in zip(images, open_all(), strict=True):
        opened.load()  # Until then, Pillow 10 gives a turned TIFF its stored size.
        assert_same(actual, np.array(T.Compose(steps)(opened)))


def describe(image):
    return f"{image.format.lower()} {image.info.get('dpi')}"


def test_format_and_info_reach_functions_joints_and_datasets(path):
    expected = list(map(describe, open_all()))
    joint = Joint(lambda image, other: (image, describe(image) + describe(other)))

    ((alone,),) = load_only(path, {"image": [Decode(), describe]})
    ((_, both),) = load_only(path, {"image": [joint.image, AS_LIST], "other": [joint.target]})

    assert list(alone) == [image for image, _ in Dataset(path, describe)] == expected
    assert both == [2 * value for value in expected]
