"""JPEG files with stray bytes, with damage, and in rare codings, through `write` and `Decode`."""

import io
import re
import shlex
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torchvision.transforms as T
from ffcv import fields
from ffcv.libffcv import imdecode
from PIL import Image, ImageFile
from support import datasets
from support.datasets import decode, encode
from support.image_files import ARITHMETIC_JPEG, make_lossless_jpeg
from support.loading import assert_same, load_only
from torchvision.datasets import ImageFolder

import ffcv_bridge
from ffcv_bridge import DataError, Decode, Loader, write
from ffcv_bridge.beton.reading.files import parse_image
from ffcv_bridge.beton.reading.storage import Storage
from ffcv_bridge.cli import main

CAT = np.ascontiguousarray(skimage.data.chelsea()[:299:2, :449:2])
BASELINE = encode(CAT)
JPEGS = {
    "baseline": BASELINE,
    "optimised": encode(CAT, optimize=True, subsampling="4:4:4"),
    "grey": encode(CAT, "L"),
    "restarts": encode(CAT, restart_marker_rows=1, subsampling="4:2:2"),
    "progressive": encode(CAT, progressive=True),
    "progressive_restarts": encode(CAT, progressive=True, restart_marker_blocks=50),
}
CMYK = encode(CAT, "CMYK")
LOSSLESS = make_lossless_jpeg(CAT[:40, :50])


def make_junk(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def insert(content, position, junk):
    return content[:position] + junk + content[position:]


def list_markers(content):
    """Return the position of each marker after the first scan's header."""
    start = content.index(b"\xff\xda") + 2
    return [match.start() for match in re.compile(rb"\xff[\xc4\xd0-\xda]").finditer(content, start)]


def save_all(tmp_path, contents):
    (folder := tmp_path / "in/a").mkdir(parents=True)
    for number, content in enumerate(contents):
        (folder / f"{number:03}.jpg").write_bytes(content)
    return folder.parent


def write_all(tmp_path, contents, **options):
    """Return what `write` returns, and the bytes that it stored."""
    written = write(save_all(tmp_path, contents), path := tmp_path / "out.beton", **options)
    field = Storage(str(path), {}, True).fields["image"]
    return written, [field.read_bytes(index) for index in range(written.samples)]


def is_refused(content):
    try:
        parse_image("RGB", content)
    except (ValueError, OSError):
        return True
    return False


def is_silent_in_ffcv(content, shape=CAT.shape):
    source = np.frombuffer(content, np.uint8)
    size = shape[:2]
    return imdecode(source, np.empty(shape, np.uint8), *size, *size) == 0


@pytest.mark.slow
@pytest.mark.parametrize("make", [bytes, make_junk], ids=["zeros", "arbitrary"])
@pytest.mark.parametrize("kind", JPEGS)
def test_stray_bytes_are_removed_losslessly(tmp_path, kind, make):
    original = JPEGS[kind]
    files = [insert(original, -2, make(size)) for size in (99, 1403)]
    files += [insert(original, position, make(16)) for position in list_markers(original)[:20]]

    written, stored = write_all(tmp_path, files)

    assert stored == [original] * len(files)
    assert (written.cleaned, written.kept, written.skipped) == (len(files), 0, 0)
    for content in files:
        assert_same(parse_image("RGB", content), decode(original))


def test_stray_bytes_in_the_header_or_a_missing_end_marker_cost_no_quality(tmp_path):
    files = [insert(BASELINE, BASELINE.index(b"\xff\xdb"), b"junk"), BASELINE[:-2]]

    written, stored = write_all(tmp_path, files)

    assert (stored, written.cleaned) == ([BASELINE] * 2, 2)
    assert_same(parse_image(None, BASELINE[:-2]), decode(BASELINE))


def test_a_motion_jpeg_frame_gets_the_huffman_tables_that_it_leaves_out(tmp_path):
    frame = BASELINE[: BASELINE.index(b"\xff\xc4")] + BASELINE[BASELINE.index(b"\xff\xda") :]

    _, stored = write_all(tmp_path, [frame, insert(frame, -2, make_junk(99))])

    assert stored == [BASELINE] * 2


@pytest.mark.parametrize("original", [BASELINE, CMYK, LOSSLESS], ids=["rgb", "cmyk", "lossless"])
def test_stray_bytes_are_counted_when_the_image_is_encoded_again(tmp_path, original):
    files = [original, insert(original, -2, make_junk(1403))]

    written, stored = write_all(tmp_path, files, raw=True)

    assert (stored, written.cleaned) == ([decode(original).tobytes()] * 2, 1)


def test_the_command_counts_cleaned_files(tmp_path, capsys):
    folder = save_all(tmp_path, [BASELINE, *[insert(BASELINE, -2, bytes(99))] * 2])

    assert main(["write", str(folder), str(tmp_path / "out.beton")]) == 0

    assert "kept as they were: 1. Cleaned of stray bytes: 2." in capsys.readouterr().out


def test_an_image_field_refuses_stray_bytes_and_names_the_remedy(tmp_path):
    dataset = datasets.write_images(tmp_path / "a.beton", [insert(BASELINE, -2, bytes(99))])

    with pytest.raises(
        DataError, match="stray bytes, which `ffcv-bridge write` removes from image"
    ):
        list(Loader(dataset.path, 1))


def damage_at_random(content, random):
    data = bytearray(content)
    size = random.choice([1, 4, 32])
    start = random.integers(content.index(b"\xff\xda") + 14, len(content) - 300)
    junk = random.integers(255, size=size, dtype=np.uint8).tobytes()
    old, new = [(size, junk), (size, bytes(size)), (0, junk), (size, b"")][random.integers(4)]
    data[start : start + old] = new
    return bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize("kind", JPEGS)
def test_damage_is_rarely_mistaken_for_stray_bytes(kind):
    random = np.random.default_rng(0)
    files = [damage_at_random(JPEGS[kind], random) for _ in range(200)]
    noticed = [content for content in files if not is_silent_in_ffcv(content)]

    missed = [content for content in noticed if not is_refused(content)]

    assert len(noticed) > 50
    assert len(missed) <= (0.03 * len(noticed) if "progressive" in kind else 0)


def test_an_overwritten_end_is_damage_whatever_its_length():
    for size in range(400, 440):
        assert is_refused(BASELINE[: -2 - size] + bytes(size) + BASELINE[-2:])


def lose_marker(content, position):
    return content[:position] + b"\0" + content[position + 1 :]


def set_height(content, height):
    position = content.index(b"\xff\xc0") + 5
    return content[:position] + height.to_bytes(2) + content[position + 2 :]


DAMAGED = {
    "lost_restart": lose_marker(JPEGS["restarts"], list_markers(JPEGS["restarts"])[3]),
    "lost_scan": lose_marker(JPEGS["progressive"], JPEGS["progressive"].rindex(b"\xff\xda")),
    "surplus_rows": set_height(BASELINE, 100),
    "surplus_intervals": set_height(JPEGS["restarts"], 100),
    "cmyk": CMYK[:5000] + CMYK[7000:],
    "lossless": LOSSLESS[:2000] + LOSSLESS[3000:],
}


@pytest.mark.parametrize("allows_truncation", [False, True])
@pytest.mark.parametrize("kind", DAMAGED)
def test_damage_that_pillow_hides_is_named(tmp_path, monkeypatch, kind, allows_truncation):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", allows_truncation)
    decode(DAMAGED[kind])

    with pytest.raises(DataError, match=r"000\.jpg cannot be read.*Corrupt JPEG data"):
        write_all(tmp_path, [DAMAGED[kind]])
    assert is_refused(DAMAGED[kind])


@pytest.mark.parametrize("original", [BASELINE, JPEGS["progressive"], CMYK], ids=range(3))
def test_truncated_files_follow_the_programs_setting(tmp_path, monkeypatch, original):
    content = original[: len(original) // 2]
    samples = [(np.frombuffer(content, np.uint8),)]
    path = datasets.write(tmp_path / "files.beton", samples, file=fields.BytesField())
    with pytest.raises(DataError, match=r"truncated.*LOAD_TRUNCATED_IMAGES"):
        write_all(tmp_path / "strict", [content])
    with pytest.raises(DataError, match=r"truncated.*LOAD_TRUNCATED_IMAGES"):
        list(load_only(path, {"file": [Decode("RGB")]}, 1))

    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    _, stored = write_all(tmp_path, [content], raw=True)
    ((batch,),) = load_only(path, {"file": [Decode("RGB")]}, 1)

    expected, _ = ImageFolder(tmp_path / "in", np.array)[0]
    assert stored == [expected.tobytes()]
    assert_same(batch[0], expected)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_lossless_jpeg_is_read_and_can_be_cropped(tmp_path, channels):
    pixels = CAT[:40, :50, :channels]
    content = make_lossless_jpeg(pixels)

    written, (stored,) = write_all(tmp_path, [content], quality=95)
    ((crops, _),) = Loader(tmp_path / "out.beton", 1, pipelines={"image": [T.CenterCrop(8)]})

    assert_same(parse_image(None, content), pixels)
    assert written.kept == 0
    assert_same(crops[0], decode(stored)[16:24, 21:29])
    assert np.abs(decode(stored).astype(int) - pixels).mean() < 5


def test_an_image_field_crops_a_lossless_jpeg_wherever_ffcv_decodes_it(tmp_path):
    dataset = datasets.write_images(tmp_path / "a.beton", [LOSSLESS])
    try:
        ((crops, _),) = Loader(dataset.path, 1, pipelines={"image": [T.CenterCrop(8)]})
    except DataError as error:
        if "SOF type 0xc3" not in str(error):
            raise
        pytest.skip("libjpeg-turbo reads lossless JPEGs from version 3 on")

    assert_same(crops[0], CAT[16:24, 21:29])


def test_an_arithmetic_coded_jpeg_is_read(tmp_path):
    _, stored = write_all(tmp_path, [ARITHMETIC_JPEG])
    ((crops, _),) = Loader(tmp_path / "out.beton", 1, pipelines={"image": [T.CenterCrop(8)]})

    assert stored == [ARITHMETIC_JPEG]
    assert_same(parse_image(None, ARITHMETIC_JPEG), decode(ARITHMETIC_JPEG))
    assert_same(crops[0], decode(ARITHMETIC_JPEG)[4:12, 8:16])


def test_an_arithmetic_coded_jpeg_may_have_a_few_stray_bytes_at_its_end(tmp_path):
    written, (stored,) = write_all(tmp_path, [insert(ARITHMETIC_JPEG, -2, bytes(40))])

    assert written.cleaned == 1
    assert_same(decode(stored), decode(ARITHMETIC_JPEG))
    with pytest.raises(ValueError, match="arithmetic code are left over"):
        parse_image(None, insert(ARITHMETIC_JPEG, -2, bytes(99)))


def test_a_twelve_bit_jpeg_is_refused_by_name(tmp_path):
    with pytest.raises(DataError, match=r"12-bit JPEG.*Convert it"):
        write_all(tmp_path, [make_lossless_jpeg(CAT[:8, :8].astype(int) * 16, bits=12)])


def test_the_first_image_of_a_camera_file_with_several_is_checked():
    image = Image.fromarray(CAT)
    image.save(file := io.BytesIO(), "MPO", save_all=True, append_images=[image])
    content = file.getvalue()

    assert not is_refused(insert(content, content.index(b"\xff\xd9"), bytes(99)))
    assert is_refused(content[:2000] + content[4000:])


@pytest.mark.parametrize("kind", JPEGS)
def test_any_header_gives_a_result_or_an_error(kind):
    random = np.random.default_rng(0)
    original = JPEGS[kind]
    outcomes = set()
    headers = [match.start() for match in re.finditer(rb"\xff[\xc0-\xc4\xda\xdd]", original)]
    for _ in range(100):
        content = bytearray(insert(original, -2, bytes(99)))
        content[random.choice(headers) + random.integers(1, 20)] = random.choice([0, 1, 17, 63])
        outcomes.add(is_refused(bytes(content)))

    assert outcomes == {True, False}


def test_harmless_oddities_are_not_damage(tmp_path):
    """libjpeg warns of both oddities, with codes that differ between libjpeg.so.62 and .so.8."""
    version = BASELINE.index(b"JFIF") + 5
    band_end = BASELINE.index(b"\xff\xda") + 12
    files = [BASELINE[:at] + b"\x09" + BASELINE[at + 1 :] for at in (version, band_end)]

    _, stored = write_all(tmp_path, files, raw=True)

    assert stored == [decode(BASELINE).tobytes()] * 2


def test_message_codes_are_declared_after_the_abi_version():
    """With libjpeg.so.62 the wrong include order is harmless, so only the preprocessor shows it."""
    source = Path(ffcv_bridge.__file__).parent / "compiler/kernels/jpeg/jpeg.c"
    flags = shlex.split(subprocess.check_output(["pkg-config", "--cflags", "libjpeg"], text=True))
    flags += ["-E", "-Wundef", "-Wsystem-headers", "-I", sysconfig.get_path("include")]

    result = subprocess.run(["cc", *flags, source], capture_output=True, text=True, check=True)

    assert "JPEG_LIB_VERSION" not in result.stderr
