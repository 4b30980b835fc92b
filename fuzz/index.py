"""The Atheris target for the index reader: python fuzz/index.py EXTENSION [libFuzzer's options]

EXTENSION is the C module, built with the sanitizers. An input is a flag byte and an index file.
- Whatever the index holds, it is either set aside or gives the true seek tables, and no sample is
  reported as damaged.
- If the flag is odd, the entries are sealed again, as only a forger would. Then the tables must
  still lie inside the file, and decoding with them must be memory-safe.
"""

# ruff: noqa: E402
import ctypes
import importlib.util
import inspect
import io
import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import numpy as np
from PIL import Image

spec = importlib.util.spec_from_file_location(
    "ffcv_bridge.compiler.kernels.jpeg._jpeg", sys.argv.pop(1)
)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)

from ffcv_bridge import write
from ffcv_bridge.beton.reading.index import Index, IndexedField
from ffcv_bridge.beton.reading.index_format import OFFSET, SEAL_SIZE, find_index_file
from ffcv_bridge.beton.reading.storage import Storage
from ffcv_bridge.compiler.kernels.jpeg.native import compute_checksum, decode_rows

HEIGHT, WIDTH = 24, 72
COUNT = 3
INDICES = np.arange(COUNT)


def write_dataset(path):
    random = np.random.default_rng(0)
    images = []
    for subsampling in range(COUNT):
        image = Image.fromarray(random.integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8))
        image.save(file := io.BytesIO(), "JPEG", quality=98, subsampling=subsampling)
        images.append((Image.open(file), 0))
    write(images, path, quality=90)


def seal(content):
    start = max(len(content) - (COUNT + 1) * OFFSET.itemsize, 0)
    offsets = np.frombuffer(bytes(content[start:]).ljust(32), OFFSET).tolist()
    for number in range(COUNT):
        first, stop = offsets[number : number + 2]
        if 0 <= first < stop - SEAL_SIZE < len(content) - SEAL_SIZE:
            checksum = compute_checksum(bytes(content[first + SEAL_SIZE : stop])) ^ number
            content[first : first + SEAL_SIZE] = checksum.to_bytes(SEAL_SIZE, "little")


def read_tables(storage):
    """Return whether any sample seems damaged, and the seek tables if the index is in use."""
    field = storage.fields["image"]
    field.index = None
    storage.open_index()
    with storage.open_pages(INDICES, COUNT, [], None) as pages:
        is_damaged = bool(list(field.find_damage(INDICES, pages)))
    if not (entries := field.look_up(INDICES)):
        return is_damaged, None
    starts = entries.table_addresses - entries.memory.ctypes.data
    sizes = entries.table_sizes
    assert ((starts >= 0) & (sizes >= 0) & (starts + sizes <= len(entries.memory))).all()
    return is_damaged, list(map(ctypes.string_at, entries.table_addresses.tolist(), sizes.tolist()))


def main(folder):
    write_dataset(path := folder / "photos.beton")
    storage = Storage(str(path), {}, os_cache=True)
    index = find_index_file(path)
    jpegs = [storage.fields["image"].read_bytes(number) for number in INDICES]
    _, true_tables = read_tables(storage)
    assert all(true_tables)
    (corpus := folder / "corpus").mkdir()
    for flag in (b"0", b"1"):
        (corpus / flag.decode()).write_bytes(flag + index.read_bytes())

    def test_one_input(data):
        is_forged = int.from_bytes(data[:1]) % 2
        content = bytearray(data[1:])
        if is_forged:
            seal(content)
        index.unlink()
        index.write_bytes(content)
        is_damaged, tables = read_tables(storage)
        assert is_forged or (not is_damaged and tables in (None, true_tables))
        for jpeg, table in zip(jpegs, tables or (), strict=False):
            decode_rows(jpeg, HEIGHT, WIDTH, HEIGHT, table)

    # `instrument_imports` would take the whole package, whose hooks cannot run instrumented.
    for reader in (Index, IndexedField):
        for _, method in inspect.getmembers(reader, inspect.isfunction):
            atheris.instrument_func(method)
    warnings.simplefilter("ignore")
    atheris.Setup([*sys.argv, str(corpus)], test_one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
