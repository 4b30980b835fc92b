"""Assembles PNG files from their chunks. A chunk is its name followed by its content."""

import struct
import zlib

import numpy as np

CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # By colour type.


def make_header(colour_type, depth, height, width):
    return b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)


def list_chunks(colour_type=3, depth=8, height=9, width=70, density=1.0, seed=0, filters=range(5)):
    """Any bytes are valid rows. With a low `density` most are zero, as in a mask's flat regions."""
    random = np.random.default_rng(seed)
    shape = height, 1 + (width * CHANNELS[colour_type] * depth + 7) // 8
    rows = random.integers(0, 256, shape, np.uint8) * (random.random(shape) < density)
    rows[:, 0] = np.resize(np.roll(filters, seed), height)
    data = zlib.compress(rows.tobytes())
    return [
        make_header(colour_type, depth, height, width),
        *[b"PLTE" + random.bytes(6)] * (colour_type == 3),
        *(b"IDAT" + part for part in (data[:7], b"", data[7:])),
        b"IEND",
    ]


def insert(position, *added, colour_type=3):
    chunks = list_chunks(colour_type)
    chunks[position:position] = added
    return chunks


def join(chunks):
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(each) - 4).to_bytes(4) + each + zlib.crc32(each).to_bytes(4) for each in chunks
    )


def flip_bits(content):
    return [
        content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :]
        for at in range(len(content))
        for bit in (0, 3, 7)
    ]
