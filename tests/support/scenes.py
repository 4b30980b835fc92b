"""Datasets with masks, boxes and files. Each image's pixels encode its own annotations."""

import io
from types import SimpleNamespace

import cv2
import numpy as np
from ffcv import fields
from PIL import Image

from support.datasets import encode, make_noise, write

COUNT = 12
CLASSES = np.array([0, 7, 90, 255], np.uint8)  # No blend of two is a valid class.
BIG_LABEL = (1 << 40) + 1  # Not representable in float32.


def to_file(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return np.frombuffer(file.getvalue(), np.uint8)


def with_palette(indices):
    image = Image.fromarray(indices).convert("P")
    image.putpalette(make_noise(256, 1).tobytes())
    return image


def make_scene(index):
    """Box number n has the value CLASSES[n + 1] in the mask, and in each channel of the image."""
    height, width = 60 + 7 * (index % 4), 100 - 9 * (index % 3)
    boxes = [[4, 6, 24, 30], [30, 32, 54, 56], [58, 4, 80, 26]][: (0, 1, 3)[index % 3]]
    mask = np.zeros((height, width), np.uint8)
    for number, (left, top, right, bottom) in enumerate(boxes):
        mask[top:bottom, left:right] = CLASSES[number + 1]
    return SimpleNamespace(
        image=np.dstack([mask] * 3),
        mask=mask,
        boxes=boxes,
        labels=[BIG_LABEL + number for number in range(len(boxes))],
        keypoints=[[(x0 + x1) / 2, (y0 + y1) / 2, 2] for x0, y0, x1, y1 in boxes],
    )


SCENES = [make_scene(index) for index in range(COUNT)]


def _pad(rows, fill, dtype, *columns):
    padded = np.full((3, *columns), fill, dtype)
    padded[: len(rows)] = np.reshape(rows, (-1, *columns))
    return padded


def write_scenes(path):
    def make_sample(index, scene):
        mask = with_palette(scene.mask) if index % 2 else Image.fromarray(scene.mask)
        return {
            "image": scene.image,
            "mask": to_file(mask),
            "boxes": scene.boxes,
            "labels": scene.labels,
            "keypoints": scene.keypoints,
            "index": index,
            "deep_mask": to_file(Image.fromarray(scene.mask.astype(np.uint16) * 257)),
            "odd_mask": to_file(Image.fromarray(scene.mask[: -1 if index == 9 else None])),
            "padded_boxes": _pad(scene.boxes, -(index % 2), np.float32, 4),
            "padded_labels": _pad(scene.labels, -1, np.int64),
            "target": {"boxes": scene.boxes, "names": ["cat"] * len(scene.boxes)},
            "twin": scene.image,
        }

    samples = [make_sample(*each) for each in enumerate(SCENES)]
    types = dict.fromkeys(samples[0], fields.JSONField())
    types |= dict.fromkeys(("mask", "deep_mask", "odd_mask"), fields.BytesField())
    types |= {"image": fields.RGBImageField(), "twin": fields.RGBImageField()}
    types["index"] = fields.IntField()
    types["padded_boxes"] = fields.NDArrayField(np.dtype("float32"), (3, 4))
    types["padded_labels"] = fields.NDArrayField(np.dtype("int64"), (3,))
    return write(path, [tuple(each.values()) for each in samples], **types)


def _list_files():
    """Each kind of file, with the values that it holds."""
    colour, grey = make_noise(21, 30), make_noise(21, 30)[..., 0]
    deep = make_noise(21, 30).astype(np.uint16) * 256 + make_noise(21, 30)
    deep[0, :2] = [[0], [65535]]
    rgba, floats, jpeg = np.dstack([colour, grey]), deep[..., 0] / np.float32(7), encode(colour)

    def stored(array, *arguments, **options):
        return to_file(Image.fromarray(array), *arguments, **options), array

    def decoded(content):
        return np.frombuffer(content, np.uint8), np.array(Image.open(io.BytesIO(content)))

    big_endian = Image.frombytes("I;16B", (30, 21), deep[..., 0].astype(">u2").tobytes())
    return {
        "grey": stored(grey),
        "palette": (to_file(with_palette(grey)), grey),
        "rgba": stored(rgba),
        "grey_alpha": stored(rgba[..., :2].copy()),
        "bits": stored(grey > 128),
        "deep": stored(deep[..., 0].copy()),
        "deep_tiff": (to_file(big_endian, "TIFF"), deep[..., 0]),
        "deep_colour": (cv2.imencode(".png", deep[..., ::-1])[1], deep),
        "deep_colour_tif": (cv2.imencode(".tiff", deep[..., ::-1])[1], deep),
        "floats": stored(floats, "TIFF"),
        "webp": stored(colour, "WEBP", lossless=True),
        "jpeg": decoded(jpeg),
        "padded_jpeg": decoded(jpeg[:-2] + bytes(40) + jpeg[-2:]),
        "grey_jpeg": decoded(encode(colour, "L")),
        "cmyk_jpeg": decoded(encode(colour, "CMYK")),
    }


FILES = _list_files()
JPEG = np.frombuffer(encode(make_noise(64, 64)), np.uint8)
DAMAGED = {
    0: FILES["grey"][0][:-200],
    2: np.frombuffer(b"no image", np.uint8),
    5: np.zeros(0, np.uint8),
    6: np.concatenate([JPEG[:1500], np.zeros(900, np.uint8), JPEG[2400:]]),
}


def write_files(folder):
    contents = [content for content, _ in FILES.values()]
    one = {"file": fields.BytesField(), "label": fields.IntField()}
    return SimpleNamespace(
        by_kind=write(
            folder / "kinds.beton", [contents] * 4, **dict.fromkeys(FILES, fields.BytesField())
        ),
        mixed=write(folder / "files.beton", [(it, n) for n, it in enumerate(contents)], **one),
        damaged=write(folder / "bad.beton", [(DAMAGED.get(n, JPEG), n) for n in range(10)], **one),
    )
