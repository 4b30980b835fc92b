"""`ffcv-bridge write`, on tar shards."""

import gzip
import io
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from source_files import JPEGS, OUT, save_shard
from support.datasets import encode, make_noise
from support.stored import list_types, read_bytes, read_values

import ffcv_bridge


def test_shards_are_read_without_unpacking(write):
    save_shard("0.tar", [0, 1])
    save_shard("1.tar.gz", [2])

    assert write("0.tar 1.tar.gz") == ""

    assert (read_bytes(OUT), read_bytes(OUT, "seg")) == (JPEGS, JPEGS[:1] * 3)
    assert read_values(OUT, "label") == [0, 1, 2]
    assert read_values(OUT, "caption") == ["photos/001.jpg"] * 3
    assert read_values(OUT, "json")[2] == {"a": 2}
    assert not Path("../v1.0").exists()


def save_members(members):
    with tarfile.open("0.tar", "w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return "0.tar"


def save_tar(names):
    return save_members(
        {name: JPEGS[0] if name[-3:] == "jpg" else name.encode() for name in names.split()}
    )


@pytest.mark.parametrize("option", ["", "--field image --field caption"])
def test_a_sample_that_lacks_a_member_can_be_skipped(write, option):
    shard = save_tar("README.md 0.jpg 1.jpg 1.txt 2.txt 3.jpg 3.txt LICENSE.txt")

    assert "Sample 0 of 0.tar cannot be read" in write(f"{shard} {option}", fails=True)
    assert write(f"{shard} {option} --skip-unreadable").count("left out") == 2

    assert read_values(OUT, "caption") == ["1.txt", "3.txt"]


@pytest.mark.parametrize(
    ("names", "fails", "message"),
    [
        ("cat.0.jpg cat.1.jpg dog.0.jpg dog.1.jpg", True, "up to the first dot"),
        ("cat.a.jpg cat.b.jpg", True, "up to the first dot"),
        ("cat/0.jpg dog/1.jpg", True, "Unpack it and write the folder"),
        ("a.rf.1f.jpg b.rf.2e.jpg", True, "up to the first dot"),
        ("0.jpg 0.txt 1.jpg 1.txt a.b.jpg a.b.txt", False, "up to the first dot"),
        ("0.jpg 0.txt 1.jpg 1.txt a.b.jpg", False, "up to the first dot"),
        pytest.param(" ".join(f"cat.{n}.jpg" for n in range(1100)), True, "Over 1,024", id="many"),
        ("0.jpg 1.jpg 0.txt 1.txt", True, "tar --sort=name"),
        ("0.jpg 0.txt 1.jpg 2.jpg 2.txt 1.txt", True, "tar --sort=name"),
    ],
)
def test_a_tar_outside_the_convention_is_reported(write, names, fails, message):
    assert message in write(f"{save_tar(names)} --skip-unreadable", fails)


@pytest.mark.parametrize("cut", [0, 100, 513, 1600])
def test_a_truncated_shard_is_refused_or_read_up_to_the_cut(write, cut):
    save_shard("0.tar", [0, 1])
    with tarfile.open("0.tar") as archive:
        second_sample = archive.getmembers()[5].offset
    Path("0.tar").write_bytes(Path("0.tar").read_bytes()[: second_sample + cut])

    assert "0.tar is not a complete tar file" in write("0.tar", fails=True)

    save_shard("1.tar", [2])
    assert "not a complete tar file" in write("0.tar 1.tar --skip-unreadable")
    assert read_values(OUT, "label") == [0, 2]


@pytest.mark.parametrize(
    ("names", "option", "fields"),
    [
        ("a/0.jpg a/1.jpg", "", ["image"]),
        ("cat/0.jpg dog/1.jpg", "--field image", ["image"]),
        ("0.left.jpg 0.right.jpg 1.left.jpg 1.right.jpg", "", ["left", "right"]),
    ],
)
def test_shards_need_no_labels(write, names, option, fields):
    assert write(f"{save_tar(names)} {option}") == ""

    assert list(list_types(OUT)) == fields


def test_a_cut_compressed_shard_keeps_its_first_samples(write):
    save_members({f"{number}.jpg": encode(make_noise(64, 64)) for number in range(40)})
    packed = gzip.compress(Path("0.tar").read_bytes())
    Path("0.tar.gz").write_bytes(packed[: len(packed) // 2])

    assert "not a complete tar file" in write("0.tar.gz --skip-unreadable")
    assert 10 < len(read_bytes(OUT)) < 21


def save_image(mode, format, **options):
    Image.fromarray(make_noise(8, 8)).convert(mode).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def to_pixels(content):
    return np.array(Image.open(io.BytesIO(content)).convert("RGB"))


@pytest.mark.parametrize(
    ("photo", "mask", "is_ambiguous"),
    [
        (("webp", "RGB", "WEBP"), ("png", "L", "PNG"), False),
        (("webp", "RGB", "WEBP"), ("png", "RGB", "PNG"), False),
        (("jpg", "RGB", "JPEG"), ("bmp", "P", "BMP"), False),
        (("jpg", "L", "JPEG"), ("gif", "P", "GIF"), False),
        (("tif", "RGB", "TIFF"), ("png", "P", "PNG"), False),
        (("tif", "RGB", "TIFF"), ("png", "RGB", "PNG"), True),
        (("png", "RGB", "PNG"), ("jpg", "L", "JPEG"), True),
    ],
)
def test_the_photo_is_told_from_its_mask(write, photo, mask, is_ambiguous):
    members = {f"0.{kind}": save_image(mode, format) for kind, mode, format in (photo, mask)}
    shard = save_members(members)

    if is_ambiguous:
        assert "--image-column" in write(shard, fails=True)
    write(f"{shard} --image-column {photo[0]}" if is_ambiguous else shard)

    image, _ = ffcv_bridge.Dataset(OUT)[0]
    np.testing.assert_array_equal(image, to_pixels(members[f"0.{photo[0]}"]))
    assert read_bytes(OUT, mask[0]) == [members[f"0.{mask[0]}"]]


def test_members_are_parsed_as_in_webdataset(write):
    np.savez(arrays := io.BytesIO(), boxes=np.ones((2, 4)))
    torch.save(torch.arange(3), tensor := io.BytesIO())
    members = {"jpg.gz": gzip.compress(JPEGS[0]), "class": b"3\n", "index": b"9", "id": b"f0"}
    members |= {"text": b"a dog", "jsn.gz": gzip.compress(b"[1]"), "pickle": b"\x80\4N."}
    members |= {"npz": arrays.getvalue(), "pth": tensor.getvalue()}

    write(save_members({f"0.{extension}": content for extension, content in members.items()}))

    expected = {"image": to_pixels(JPEGS[0]), "label": 3, "index": 9, "id": "f0", "text": "a dog"}
    expected |= {"json": [1], "pickle": [128, 4, 78, 46], "boxes": np.ones((2, 4))}
    sample = ffcv_bridge.Dataset(OUT)[0]
    sample["image"] = np.array(sample["image"])
    np.testing.assert_equal(sample, expected | {"pth": [0, 1, 2]})


def test_a_huge_member_is_refused_unread_or_left_out(write):
    info = tarfile.TarInfo("0.mp4")
    info.size = 6 << 30
    start = Path(save_tar("0.jpg")).read_bytes()[: 512 + -(-len(JPEGS[0]) // 512) * 512]
    with open("0.tar", "wb") as file:
        file.truncate(file.write(start + info.tobuf()) + info.size + 1024)  # It takes no space.

    assert "0.mp4 in 0.tar makes its sample larger than 256 MB" in write("0.tar", fails=True)

    write("0.tar --field image")
    assert read_bytes(OUT) == JPEGS[:1]
    Path("0.tar").unlink()


def test_a_compressed_member_is_unpacked_only_up_to_the_limit(write, monkeypatch):
    monkeypatch.setattr("ffcv_bridge.beton.writing.sources.archives._MAX_SAMPLE_BYTES", 1 << 20)
    shard = save_members({"0.jpg": JPEGS[0], "0.txt.gz": gzip.compress(bytes(2 << 20))})

    assert "larger than 1 MB" in write(shard, fails=True)
