"""`write`, on realistic image folders and on Datasets."""

import errno
import io
import json
import os
import resource
import signal

import ffcv
import numpy as np
import pytest
import skimage.data
import torch
import torchvision.transforms as T
from PIL import Image, ImageOps
from support.datasets import encode, make_noise
from support.loading import assert_same, start_script
from support.stored import read_bytes, read_values
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from ffcv_bridge import DataError, Dataset, Loader, write

CAT = Image.fromarray(skimage.data.chelsea()[::6, ::6])
JPEG = encode(np.array(CAT), quality=95)


def save(path, image=CAT, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(image) if isinstance(image, bytes) else image.save(path, **options)
    return path


def read(path):
    """Return each image with its label."""
    with Loader(path, 1, pipelines={"image": [T.RandomHorizontalFlip(0)]}) as loader:
        return [(images[0], labels.item()) for images, labels in loader]


def read_with_stock_ffcv(path, os_cache):
    loader = ffcv.Loader(str(path), 1, 1, os_cache, pipelines={"image": [DECODER]})
    return [(images[0].copy(), labels.item()) for images, labels in loader]


DECODER = ffcv.fields.decoders.CenterCropRGBImageDecoder((8, 8), 1)


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "my photos"
    save(root / "Zèbre à pois/B.JPG", JPEG)
    save(root / "Zèbre à pois/a.jpeg", encode(np.array(CAT), progressive=True))
    save(root / "cats/grey.jpg", CAT.convert("L"))
    save(root / "cats/cmyk.jpg", CAT.convert("CMYK"))
    save(root / "cats/a/b/palette.png", CAT.quantize())
    save(root / "cats/a b/rgba.PNG", CAT.convert("RGBA"))
    save(root / "dogs/really png.jpg", format="PNG")
    save(root / "dogs/x.webp")
    (root / "dogs/link.jpg").symlink_to(save(tmp_path / "elsewhere/x.jpg"))
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    return root


def test_a_folder_is_written_as_image_folder_reads_it(folder, tmp_path):
    expected = list(ImageFolder(folder, np.array))
    for junk in (".DS_Store", "cats/._a.jpg", "cats/Thumbs.db", "dogs/notes.txt", "__MACOSX/a.jpg"):
        save(folder / junk, b"junk")
    save(folder / ".ipynb_checkpoints/a.jpg")
    save(folder / "cats/.hidden/a.jpg")
    (folder / "cats/a/circle").symlink_to(folder / "cats")

    written = write(folder, path := tmp_path / "out.beton", raw=True)

    classes = ["Zèbre à pois", "cats", "dogs", "linked"]
    assert json.loads((tmp_path / "out.classes.json").read_bytes()) == written.classes == classes
    np.testing.assert_equal(read(path), expected)


@pytest.mark.slow
@pytest.mark.parametrize("os_cache", [True, False])
def test_stock_ffcv_reads_it_even_with_an_image_larger_than_a_page(folder, tmp_path, os_cache):
    large = Image.fromarray(make_noise(3000, 2000))
    save(folder / "cats/large.jpg", large, quality=100, subsampling=0)

    write(folder, path := tmp_path / "out.beton")

    assert ffcv.reader.Reader(str(path)).page_size > 1 << 23
    with Loader(path, 1, pipelines={"image": [DECODER]}) as loader:
        ours = [(images[0], labels.item()) for images, labels in loader]
    np.testing.assert_equal(read_with_stock_ffcv(path, os_cache), ours)
    for (image, _), (original, _) in zip(read(path), ImageFolder(folder, np.array), strict=True):
        assert np.abs(image.astype(int) - original).mean() < 5


@pytest.mark.parametrize(
    ("options", "is_kept"),
    [
        ({}, True),
        ({"max_side": 76, "quality": 95}, True),
        ({"max_side": 75}, False),
        ({"quality": 60}, False),
    ],
)
def test_a_jpeg_that_needs_no_change_keeps_its_bytes(tmp_path, options, is_kept):
    save(tmp_path / "in/a/a.jpg", JPEG)

    written = write(tmp_path / "in", path := tmp_path / "out.beton", **options)

    assert (read_bytes(path) == [JPEG]) == is_kept == written.kept
    assert read(path)[0][0].shape[1] == min(options.get("max_side", 76), 76)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    original = Image.open(save(tmp_path / "in/a" / name, exif=exif))

    write(tmp_path / "in", path := tmp_path / "out.beton", raw=True)

    assert read_bytes(path) == [ImageOps.exif_transpose(original).tobytes()]


def test_files_are_kept_with_exif_that_is_broken_or_not_wanted(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    files = [
        save(tmp_path / "in/broken.jpg", exif=b"Exif\0\0garbagegarbage", dpi=(72, 72)),
        save(tmp_path / "in/camera.jpg", format="MPO", save_all=True, append_images=[CAT]),
        save(tmp_path / "in/turned.jpg", exif=exif),
    ]

    written = write(tmp_path / "in", path := tmp_path / "out.beton")
    write(tmp_path / "in", path, apply_exif=False)

    assert written.kept == 2
    assert read_bytes(path) == [file.read_bytes() for file in files]


@pytest.mark.parametrize("values", [np.int32([[0, 51, 255]]), np.float32([[0, 0.2, 1]])])
def test_wide_values_become_uint8(tmp_path, values):
    save(tmp_path / "in/a.tiff", Image.fromarray(values))

    write(tmp_path / "in", path := tmp_path / "out.beton", raw=True)

    assert read(path)[0][0][0, :, 0].tolist() == [0, 51, 255]


def test_a_dataset_may_use_one_buffer_for_all_samples(tmp_path):
    class Reusing:
        classes = 10
        buffer = np.zeros((200, 200, 3), np.uint8)

        def __len__(self):
            return 40

        def __getitem__(self, index):
            self.buffer[:] = index
            return self.buffer, index

    write(Reusing(), path := tmp_path / "out.beton", raw=True)

    assert [set(pixels) for pixels in read_bytes(path)] == [{index} for index in range(40)]


def test_eight_bits_within_sixteen_are_scaled_and_stray_bytes_do_no_harm(tmp_path):
    save(tmp_path / "in/a.png", Image.fromarray(np.array([[0, 257, 65535]], np.uint16)))
    save(tmp_path / "in/b.jpg", JPEG[:-2] + b"\1" * 20 + JPEG[-2:])

    written = write(tmp_path / "in", path := tmp_path / "out.beton", raw=True)

    (deep, _), (stray, _) = read(path)
    assert (deep[0, :, 0].tolist(), written.classes) == ([0, 1, 255], ["in"])
    assert_same(stray, np.array(Image.open(io.BytesIO(JPEG))))


@pytest.mark.parametrize(
    "content",
    [b"", b"<html>", JPEG[:-500], JPEG[:900] + bytes(600) + JPEG[1500:]],
    ids=range(4),
)
def test_an_unreadable_image_stops_the_run_or_is_counted(folder, tmp_path, content):
    bad = folder / "cats/bad.jpg"
    path = save(tmp_path / "out/out.beton", b"older")
    save(bad, content)

    with pytest.raises(DataError, match=r"cats/bad\.jpg cannot be read"):
        write(folder, path)
    assert (os.listdir(path.parent), path.read_bytes()) == (["out.beton"], b"older")

    with pytest.warns(UserWarning, match=r"bad\.jpg cannot be read.*left out"):
        written = write(folder, path, on_error="skip")
    assert (written.samples, written.skipped, len(read(path))) == (10, 1, 10)


def test_a_write_that_runs_out_of_space_harms_nothing(folder, tmp_path):
    path = save(tmp_path / "out/out.beton", b"older")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((1 << 23) + 5000, limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            write(folder, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert (os.listdir(path.parent), path.read_bytes()) == (["out.beton"], b"older")


@pytest.mark.parametrize("count", [1, 5])
def test_a_failure_of_the_background_sync_is_raised_and_harms_nothing(tmp_path, monkeypatch, count):
    """Linux reports a failed write only once, so all later syncs succeed."""
    path = save(tmp_path / "out/out.beton", b"older")
    failures = [errno.EIO]

    def fail_once(descriptor):
        if failures:
            raise OSError(failures.pop(), "The disk failed")

    monkeypatch.setattr(os, "fdatasync", fail_once)
    with pytest.raises(OSError, match="The disk failed"):
        write([np.zeros((1000, 1000, 3), np.uint8)] * count, path, raw=True)

    assert (os.listdir(path.parent), path.read_bytes()) == (["out.beton"], b"older")


def test_a_jpeg_does_not_borrow_the_quantisation_tables_of_the_one_before(tmp_path):
    progressive = encode(np.array(CAT), progressive=True)
    files = [progressive, progressive.replace(b"\xff\xdb\0\x43", b"\xff\xfe\0\x43")] * 2

    with pytest.warns(UserWarning, match="Quantization table"):
        written = write(files, tmp_path / "out.beton", on_error="skip", num_workers=1)

    assert (written.kept, written.skipped) == (2, 2)


def test_class_folders_keep_their_accents_as_they_are_encoded(tmp_path):
    names = ["e\u0301", "f", "\xe9"]
    path = tmp_path / "out.beton"
    for name in names:
        save(tmp_path / "in" / name / "a.jpg", JPEG)

    with pytest.raises(ValueError, match=r"2 class folders .* decomposed accents.*classes="):
        write(tmp_path / "in", path)
    written = write(tmp_path / "in", path, classes=names[::-1])

    assert (written.classes, read_values(path, "label")) == (names[::-1], [2, 1, 0])


STALLING = """
    import time, numpy as np
    from ffcv_bridge import write

    class Stalling:
        def __len__(self):
            return 200

        def __getitem__(self, index):
            if index == 100:
                print("ready", flush=True)
                time.sleep(200)
            return np.zeros((64, 64, 3), np.uint8), 0

    write(Stalling(), "out/out.beton", raw=True, num_workers=1)
"""


@pytest.mark.slow
def test_a_killed_write_harms_nothing(tmp_path):
    path = save(tmp_path / "out/out.beton", b"older")
    script = start_script(tmp_path, STALLING)
    assert script.stdout.readline() == "ready\n", script.stderr.read()

    script.send_signal(signal.SIGKILL)
    script.communicate()

    assert [name for name in os.listdir(path.parent) if not name.startswith(".")] == ["out.beton"]
    assert path.read_bytes() == b"older"


@pytest.mark.parametrize(
    "convert",
    [
        lambda image: image,
        np.array,
        T.PILToTensor(),
        T.ToTensor(),
        lambda image: np.array(image).transpose(2, 0, 1),
    ],
)
def test_a_dataset_may_hold_any_kind_of_image(tmp_path, convert):
    labels = [torch.tensor(4), np.int64(-1), 1 << 40]

    write([(convert(CAT), label) for label in labels], path := tmp_path / "out.beton", raw=True)

    np.testing.assert_equal(read(path), [(np.array(CAT), int(label)) for label in labels])


def test_an_image_folder_keeps_its_bytes_and_its_classes(folder, tmp_path):
    write(ImageFolder(folder), path := tmp_path / "out.beton")
    assert read_bytes(path)[0] == JPEG
    assert len(json.loads((tmp_path / "out.classes.json").read_bytes())) == 4

    write([{"image": CAT, "label": 0.5}], path)
    assert read(path)[0][1] == 0.5
    assert not (tmp_path / "out.classes.json").exists()


def test_parts_of_an_image_folder_keep_its_bytes_and_classes(folder, tmp_path):
    whole = ImageFolder(folder)
    path = tmp_path / "out.beton"

    written = write(Subset(Subset(whole, [9, 0]), torch.tensor([1, 0])) + Subset(whole, [0]), path)

    assert (written.kept, read_bytes(path)[0], written.classes) == (3, JPEG, whole.classes)
    assert read_values(path, "label") == [0, 3, 0]
    assert write(whole + ImageFolder(folder / "cats"), path).classes is None


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ([(T.ToTensor()(CAT) - 0.5, 0)], {}, ValueError, "leave Normalize out"),
        ([(CAT, 0), (CAT, 0.5)], {}, ValueError, "Sample 1 has the label 0.5"),
        ([(CAT, 0, 0)], {}, ValueError, "3 parts"),
        ([], {}, DataError, "no readable image"),
        (5, {}, ValueError, "a Dataset or an iterable"),
        ("nowhere", {}, ValueError, "not a folder"),
        ([CAT], {"keep_original": True, "max_side": 9}, ValueError, "cannot be kept"),
        ([{"img": CAT}], {"max_side": 9}, ValueError, "no field named `image`"),
        ([CAT], {"raw": True, "quality": 90}, ValueError, "not for raw"),
    ],
)
def test_misuse_gets_a_clear_error_and_leaves_nothing(tmp_path, source, options, error, message):
    with pytest.raises(error, match=message):
        write(source, tmp_path / "out.beton", **options)

    assert os.listdir(tmp_path) == []


def test_only_a_dataset_is_replaced(tmp_path):
    with pytest.raises(ValueError, match="not a dataset file name"):
        write([CAT], save(tmp_path / "photo.jpg", JPEG))


def test_a_link_shares_the_class_names_of_its_target(tmp_path):
    target = tmp_path / "target.beton"
    link = tmp_path / "link.beton"
    write([(JPEG, "cat")], target)
    link.symlink_to(target)
    assert Dataset(link).classes == ["cat"]

    write([(JPEG, "dog")], link)

    assert Dataset(target).classes == Dataset(link).classes == ["dog"]
