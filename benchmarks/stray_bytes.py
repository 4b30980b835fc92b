"""Measures how often `Decode` mistakes stray bytes in a JPEG for damage, and the reverse."""

import argparse
import io
import re
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from ffcv_bridge.beton.reading.files import parse_image
from ffcv_bridge.beton.reading.jpeg import _decode_strictly
from ffcv_bridge.compiler.kernels.jpeg.markers import list_header

MARKER = re.compile(rb"\xff[^\0]")
ENCODINGS = {"quality": 75}, {"restart_marker_rows": 1}, {"progressive": True}


def list_files(folder):
    for path in sorted(folder.iterdir()):
        yield path.read_bytes()
        for options in ENCODINGS:
            Image.open(path).save(file := io.BytesIO(), "JPEG", **options)
            yield file.getvalue()


def skip_segment(content, start):
    return start + 2 + int.from_bytes(content[start + 2 : start + 4])


def find_coded_data(content):
    """Return where the first scan's data starts, and where each run of coded data ends."""
    start = position = skip_segment(content, max(each.stop for each in list_header(content)))
    ends = []
    while (marker := MARKER.search(content, position))[0] != b"\xff\xd9":
        ends.append(marker.start())
        position = marker.end()
        if not 0xD0 <= marker[0][1] <= 0xD7:  # Not a restart marker, so another scan follows.
            position = skip_segment(content, content.index(b"\xff\xda", marker.start()))
    return start, [*ends, marker.start()]


def add_stray_bytes(content, ends, random):
    index, count = random.choice(ends), random.choice([1, 4, 16, 16, 40, 99, 1403])
    stray = random.integers(0, random.choice([1, 255, 256]), count, np.uint8).tobytes()
    return content[:index] + stray + content[index:]


def add_damage(content, start, stop, random):
    count = min(random.choice([4, 32, 512]), (stop - start) // 4)
    index, noise = random.integers(start, stop - count), random.integers(0, 255, count, np.uint8)
    changes = [
        (index, 1, bytes([content[index] ^ 1 << random.integers(8)])),
        (index, 1, bytes([content[index] ^ random.integers(1, 256)])),
        *((at, count, new) for at in (index, stop - count) for new in (bytes(count), bytes(noise))),
        (index, count, b""),
        (index, 0, bytes(noise)),
    ]
    index, removed, inserted = changes[random.integers(len(changes))]
    return content[:index] + inserted + content[index + removed :]


def try_to(decode, *arguments):
    try:
        return decode(*arguments)
    except ValueError:
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEG files")
    random, files, wrong = np.random.default_rng(2026), Counter(), Counter()
    for content in list_files(parser.parse_args().photos):
        pixels, (start, ends) = parse_image("RGB", content), find_coded_data(content)
        opened = Image.open(io.BytesIO(content))
        for _ in range(5):
            result = try_to(parse_image, "RGB", add_stray_bytes(content, ends, random))
            files["stray bytes"] += 1
            wrong["stray bytes"] += not np.array_equal(result, pixels)
        for _ in range(8):
            damaged = add_damage(content, start, ends[-1], random)
            if not np.array_equal(result := try_to(parse_image, "RGB", damaged), pixels):
                is_noticed = try_to(_decode_strictly, damaged, opened) is None
                kind = f"damage that libjpeg {'warns of' if is_noticed else 'does not notice'}"
                files[kind] += 1
                wrong[kind] += result is not None
    print("| Seeded change | Files | Wrong verdicts |\n|---|---|---|")
    for kind, count in files.items():
        print(f"| {kind} | {count:,} | {wrong[kind] / count:.1%} |")


if __name__ == "__main__":
    main()
