"""The files that the tests of `ffcv-bridge write` share."""

import io
import json
import tarfile
from pathlib import Path

from support.datasets import encode, make_noise

OUT = Path("out.beton")
JPEGS = [encode(make_noise(8, 8 + number)) for number in range(3)]
NAMES = "001.jpg", "b.1.JPG", "sub/é.jpeg"


def read_classes():
    return json.loads(Path("out.classes.json").read_bytes())


def save_table(text):
    Path("photos/t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return "photos/t.csv"


def save_shard(name, numbers, without=None):
    with tarfile.open(name, "w:gz" if name.endswith("gz") else "w") as archive:
        for number in numbers:
            members = {"txt": b"photos/001.jpg", "cls": b"%d\n" % number, "JPG": JPEGS[number]}
            members |= {"json": b'{"a": %d}' % number, "seg.jpg": JPEGS[0]}
            for extension in members.keys() - {without}:
                info = tarfile.TarInfo(f"../v1.0/{number}.{extension}")
                info.size = len(members[extension])
                archive.addfile(info, io.BytesIO(members[extension]))
