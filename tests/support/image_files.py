"""Image files of kinds that Pillow does not write."""

import base64
import io
import struct
import zlib

import numpy as np
import tifffile

# A gradient of 16 x 24 pixels, written by `cjpeg -arithmetic`.
ARITHMETIC_JPEG = base64.b64decode(
    "/9j/4AAQSkZJRgABAQAAAQABAAD/2wBDAAgGBgcGBQgHBwcJCQgKDBQNDAsLDBkSEw8UHRofHh0aHBwgJC4nICIsIxwc"
    "KDcpLDAxNDQ0Hyc5PTgyPC4zNDL/2wBDAQkJCQwLDBgNDRgyIRwhMjIyMjIyMjIyMjIyMjIyMjIyMjIyMjIyMjIyMjIy"
    "MjIyMjIyMjIyMjIyMjIyMjIyMjL/yQARCAAQABgDASIAAhEBAxEB/8wACgAQEAUBEBEF/9oADAMBAAIRAxEAPwD/ALk5"
    "QfHERGLmv4pzmI0eBlY4d6L03XBbAdWsnElDAJhQJJEHhyv/AKqM3FGDAR6dkoLkWqX/2Q=="
)


def _segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def make_lossless_jpeg(pixels, bits=8):
    """Predicts each value of an HWC array from its left neighbour. Size n has the 5-bit code n."""
    height, width, channels = pixels.shape
    values = pixels.astype(int)
    differences = np.diff(values, axis=1, prepend=0)
    differences[:, 0] = np.diff(values[:, 0], axis=0, prepend=1 << bits - 1)
    stream = ""
    for difference in differences.ravel().tolist():
        size = abs(difference).bit_length()
        extra = (difference - (difference < 0)) % (1 << size)
        stream += f"{size << size | extra:0{5 + size}b}"
    stream += "1" * (-len(stream) % 8)
    names = b"RGB"[:channels]
    frame = struct.pack(">BHHB", bits, height, width, channels)
    return b"".join([
        b"\xff\xd8",
        _segment(0xC3, frame + b"".join(bytes([name, 0x11, 0]) for name in names)),
        _segment(0xC4, bytes([0, 0, 0, 0, 0, 17, *[0] * 11, *range(17)])),
        _segment(0xDA, bytes([channels, *(it for name in names for it in (name, 0)), 1, 0, 0])),
        int(stream, 2).to_bytes(len(stream) // 8).replace(b"\xff", b"\xff\0"),
        b"\xff\xd9",
    ])  # fmt: skip


def make_deep_png(values, transparent=b""):
    """A 16-bit PNG file from an HWC array of uint16."""
    height, width, channels = values.shape
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, colour_type, 0, 0, 0),
        *([b"tRNS" + transparent] if transparent else []),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(each) - 4).to_bytes(4) + each + zlib.crc32(each).to_bytes(4) for each in chunks
    )


def make_tiff(values, photometric="rgb", **options):
    tifffile.imwrite(file := io.BytesIO(), values, photometric=photometric, **options)
    return file.getvalue()


def make_deep_pnm(values, maximum=65535):
    """A PGM file from an HW array, or a PPM file from an HWC array."""
    header = f"P{values.ndim + 3} {values.shape[1]} {values.shape[0]} {maximum}\n"
    return header.encode() + values.astype(">u2").tobytes()


def make_packed_bmp(words, masks):
    """16 bits a pixel, from an HW array of even width. `masks` are those of red, green and blue."""
    height, width = words.shape
    info = struct.pack("<IiiHHI20x3I", 40, width, -height, 1, 16, 3, *masks)
    start = 14 + len(info)
    header = struct.pack("<2sI4xI", b"BM", start + 2 * words.size, start)
    return header + info + words.astype("<u2").tobytes()
