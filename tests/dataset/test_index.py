"""The index beside a dataset: it speeds loading up and finds damage, but changes no result."""

import io
import os
import shutil
import sys
import warnings
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import skimage.data
import torch
import torchvision.transforms as T
from ffcv import fields
from numpy.testing import assert_equal
from PIL import Image
from support import datasets
from support.datasets import Dataset, encode, make_noise, write_images
from support.loading import assert_same, collect, load_only, make_loader
from support.operations import PairField

import ffcv_bridge
from ffcv_bridge import DataError, Decode, write
from ffcv_bridge.beton.reading import files
from ffcv_bridge.beton.reading.index_format import ENTRY, HEADER, OFFSET
from ffcv_bridge.beton.reading.storage import Storage
from ffcv_bridge.beton.writing.indexing import write_index
from ffcv_bridge.cli import main
from ffcv_bridge.compiler.kernels.jpeg import _jpeg
from ffcv_bridge.compiler.kernels.jpeg.native import compute_checksum
from ffcv_bridge.loading.runtime.tasks import program

pytestmark = pytest.mark.filterwarnings("error:.*is not used")

CROP = T.RandomResizedCrop(40)


class OwnCode:
    def __init__(self):
        self.crop = T.RandomResizedCrop(40)

    def __call__(self, image):
        return self.crop(image)


def make_jpegs():
    photo = skimage.data.astronaut()
    options = [
        {},
        {"subsampling": "4:4:4", "optimize": True},
        {"subsampling": "4:2:2", "restart_marker_blocks": 5},
        {"mode": "L"},
        {"progressive": True},
    ]
    return [encode(photo[7 * n : 300, n:333], **options[n % 5]) for n in range(20)]


@pytest.fixture(scope="module")
def original(data):
    return write_images(data.folder / "to_index.beton", [*make_jpegs(), make_noise(50, 60)])


@pytest.fixture
def indexed(original, tmp_path):
    path = Path(shutil.copy(original.path, tmp_path / "photos.beton"))
    write_index(path)
    return Dataset(str(path), original.images)


def find_index(dataset):
    return Path(f"{dataset.path}.index")


def load(dataset, steps=(CROP,), **arguments):
    with make_loader(dataset, list(steps), **arguments) as loader:
        return [collect(loader) for _ in range(2)]


def flip_bit(path, offset):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def find_sample(path, index, name="image"):
    extents = Storage(str(path), {}, os_cache=True).fields[name].extents
    return int(extents.pointers[index]), int(extents.sizes[index])


@pytest.mark.parametrize("os_cache", [True, False])
@pytest.mark.parametrize("step", [CROP, OwnCode()], ids=["compiled", "traced"])
def test_an_index_changes_no_pixel(original, indexed, step, os_cache):
    actual = load(indexed, [step], os_cache=os_cache)

    assert_equal(actual, load(original, [step]))


def test_an_index_is_small_and_leaves_the_dataset_alone(original, indexed):
    stored = Storage(indexed.path, {}, os_cache=True).fields["image"].extents.sizes[:20].sum()

    assert write_index(Path(indexed.path))[1:] == (20, 16, 0)
    assert find_index(indexed).stat().st_size <= 0.04 * stored
    assert Path(indexed.path).read_bytes() == Path(original.path).read_bytes()


@pytest.mark.parametrize("kind", ["compiled", "traced", "file"])
def test_only_the_crops_blocks_are_decoded(tmp_path, kind):
    """The last image's first blocks are overwritten, and the index is forged to hide that."""
    jpeg = encode(make_noise(96, 160), quality=100)
    path = tmp_path / "copies.beton"
    crop = T.CenterCrop(16)
    if kind == "file":
        samples = [(np.frombuffer(jpeg, np.uint8), 0)] * 24  # More than planning decodes.
        datasets.write(path, samples, image=fields.BytesField(), label=fields.IntField())
    else:
        write_images(path, [jpeg] * 24)
    steps = {
        "compiled": [crop],
        "traced": [lambda image: crop(image)],
        "file": [Decode("RGB"), crop],
    }
    write_index(path)
    dataset = Dataset(str(path), [])
    content = Path(f"{path}.index").read_bytes()
    expected = load(dataset, steps[kind])
    (start, stop) = np.frombuffer(content[-16:], OFFSET)

    first_block = jpeg.index(b"\xff\xda") + 20
    changed = jpeg[:first_block] + bytes(999) + jpeg[first_block + 999 :]
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), changed, find_sample(path, 23)[0])
    entry = compute_checksum(changed).to_bytes(8, "little") + content[start + 16 : stop]
    seal = (compute_checksum(entry) ^ 23).to_bytes(8, "little")
    find_index(dataset).write_bytes(content[:start] + seal + entry + content[stop:])

    assert_equal(load(dataset, steps[kind]), expected)
    find_index(dataset).unlink()
    with pytest.raises(DataError, match="Corrupt JPEG"):
        load(dataset, steps[kind])


JPEG = encode(make_noise(96, 160))
CENTRE = T.CenterCrop(16)
CROPPED = np.asarray(CENTRE(Image.open(io.BytesIO(JPEG))))


@pytest.fixture
def jpeg_files(tmp_path):
    samples = [(np.frombuffer(JPEG, np.uint8), label) for label in range(8)]
    path = tmp_path / "files.beton"
    datasets.write(path, samples, image=fields.BytesField(), label=fields.IntField())
    return Dataset(str(path), [])


def test_with_no_index_traced_code_gets_jpegs_on_first_use(tmp_path, monkeypatch):
    dataset = write_images(tmp_path / "copies.beton", [JPEG] * 8)

    with make_loader(dataset, [lambda image: CENTRE(image)]) as loader:
        loader.explain()  # Planning decodes whole images, but only the first few.
        monkeypatch.delattr(program.StoredImages, "set_sources")

        assert_equal(collect(loader)[7], CROPPED)


def test_with_no_index_a_program_decodes_the_files(jpeg_files, monkeypatch):
    loader = make_loader(jpeg_files, [Decode("RGB"), CENTRE])
    loader.explain()  # Planning decodes whole images.
    monkeypatch.setattr(files, "decode_jpeg", Mock(side_effect=AssertionError))

    assert_equal(collect(loader)[7], CROPPED)


def test_with_no_index_a_dataset_keeps_its_files_lazy(jpeg_files, monkeypatch):
    monkeypatch.delattr(_jpeg, "decode_into")

    assert_equal(np.asarray(ffcv_bridge.Dataset(jpeg_files.path, CENTRE)[7][0]), CROPPED)


def test_no_jpeg_is_read_to_its_end_with_an_index(indexed):
    field = Storage(indexed.path, {}, os_cache=True).open_index().fields["image"]
    storage = Storage(indexed.path, {}, os_cache=True)
    indices = np.arange(21)

    with storage.open_pages(indices, 21, [], None) as pages:
        assert not list(field.find_damage(indices, pages))

    assert np.flatnonzero(field.unverified).tolist() == [20]  # The raw image.


@pytest.mark.parametrize("os_cache", [True, False])
@pytest.mark.parametrize("sample", [1, 9, 20])
def test_a_changed_byte_that_still_decodes_is_found(indexed, sample, os_cache):
    flip_bit(indexed.path, find_sample(indexed.path, sample)[0] + 30)  # In a quantisation table.

    with pytest.raises(DataError, match=f"Sample {sample} .* have changed .*ffcv-bridge index"):
        load(indexed, os_cache=os_cache)
    with pytest.warns(UserWarning, match=f"Sample {sample} "):
        epochs = load(indexed, os_cache=os_cache, on_error="skip")

    assert [set(range(21)) - set(epoch) for epoch in epochs] == [{sample}] * 2


@pytest.mark.parametrize("name", ["array", "blob", "json", "tensor"])
def test_every_stored_field_has_checksums(tmp_path, name, capsys):
    path = tmp_path / "all.beton"
    kinds = {"blob": fields.BytesField(), "json": fields.JSONField()}
    kinds["array"] = fields.NDArrayField(np.dtype("f4"), (3,))
    kinds["tensor"] = fields.TorchTensorField(torch.int64, (2,))
    rows = [
        (np.full(n + 1, n, "u1"), [n, 1000], np.full(3, n, "f4"), torch.tensor([n, n]))
        for n in range(8)
    ]
    write_index(Path(datasets.write(path, rows, **kinds)))
    flip_bit(path, find_sample(path, 5, name)[0] + 1)

    with pytest.raises(DataError, match=f"Sample 5 .* field '{name}'"):
        list(load_only(str(path), {name: [kinds[name].get_decoder_class()()]}))
    assert main(["inspect", str(path), "--verify"]) == 1
    assert "Damaged samples: 1 of 8" in capsys.readouterr().out


def test_a_jpeg_that_was_damaged_before_indexing_is_still_reported(indexed):
    pointer, size = find_sample(indexed.path, 6)
    with open(indexed.path, "r+b") as file:
        os.pwrite(file.fileno(), b"\xff\xd9" * 20, pointer + size - 400)

    assert write_index(Path(indexed.path))[1:] == (19, 15, 1)
    with pytest.raises(DataError, match=r"Sample 6 .*Corrupt"):
        load(indexed, [T.Lambda(lambda image: image.crop((0, 0, 8, 8)))])


def overwrite(position, content):
    return lambda index: index[:position] + content + index[position + len(content) :]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda index: b"", "not an index"),
        (lambda index: b"name,label\n" * 50, "not an index"),
        (overwrite(8, b"\x02"), "version 2"),
        (overwrite(16, b"12345678"), "another dataset"),
        (lambda index: index[:100], "damaged"),
        (lambda index: index[:-8], "damaged"),
        (lambda index: index + bytes(8), "damaged"),
        (overwrite(HEADER.itemsize + ENTRY.itemsize + 9, b"??"), "damaged"),
        (lambda index: index[:-80] + index[-72:-64] + index[-72:], "damaged"),
    ],
)
def test_an_unusable_index_is_set_aside(original, indexed, change, cause):
    find_index(indexed).write_bytes(change(find_index(indexed).read_bytes()))

    with pytest.warns(UserWarning, match=f"is not used: .*{cause}.*ffcv-bridge index") as caught:
        actual = load(indexed)

    assert len(caught) == 1
    assert_equal(actual, load(original))


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_an_index_that_is_no_file_is_set_aside(indexed, make):
    find_index(indexed).unlink()
    make(find_index(indexed))

    with pytest.warns(UserWarning, match="is not used"):
        assert len(load(indexed)[0]) == 21


def test_no_change_to_an_index_gives_a_wrong_pixel_or_an_error(original, indexed):
    random = np.random.default_rng(0)
    content = find_index(indexed).read_bytes()
    expected = load(original)
    for _ in range(40):
        changed = np.frombuffer(content, np.uint8).copy()
        # The header and the offsets are a small part of the file, so they get half of the changes.
        position = random.integers(*random.choice([(0, len(content)), (-176, 24)]))
        changed[position] ^= random.integers(1, 256, dtype=np.uint8)
        find_index(indexed).write_bytes(changed)

        with pytest.warns(UserWarning, match="is not used"):
            assert_equal(load(indexed), expected)


def test_a_dataset_written_again_with_the_same_sizes_does_not_look_damaged(tmp_path):
    write_index(Path(write_images(tmp_path / "a.beton", list(make_noise(40, 9)[:, None])).path))
    dataset = write_images(tmp_path / "a.beton", list(make_noise(40, 9)[:, None]))

    with pytest.warns(UserWarning, match="written again"):
        assert_equal(load(dataset, [])[0], dict(enumerate(dataset.images)))


@pytest.mark.parametrize("is_in_place", [True, False])
def test_an_index_may_change_while_it_is_in_use(original, indexed, is_in_place):
    with make_loader(indexed, [CROP]) as loader, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        first = collect(loader)
        os.truncate(find_index(indexed), 0) if is_in_place else write_index(Path(indexed.path))

        assert_equal([first, collect(loader)], load(original))

    assert sum("changed while in use" in str(warning.message) for warning in caught) == is_in_place


def test_a_copy_or_a_link_keeps_its_index(indexed, tmp_path):
    for source in (indexed.path, find_index(indexed)):
        shutil.copyfile(source, str(source).replace("photos.", "copy."))
    (tmp_path / "link.beton").symlink_to(indexed.path)

    for name in ("copy.beton", "link.beton"):
        assert not make_loader(Dataset(tmp_path / name, []), [CROP]).explain().notes


def test_a_link_may_have_an_index_of_its_own(indexed, tmp_path):
    """As in caches that store each file under its hash."""
    (tmp_path / "link.beton").symlink_to(indexed.path)
    (tmp_path / "link.beton.index").symlink_to(find_index(indexed).rename(tmp_path / "blob"))

    assert not make_loader(Dataset(tmp_path / "link.beton", []), [CROP]).explain().notes


def test_a_dataset_with_a_custom_field_can_be_indexed(data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    path = shutil.copy(data.everything, tmp_path)

    assert main(["index", path]) == 1
    assert "--custom-field pair=module:Class" in capsys.readouterr().err
    assert main(["index", path, "--custom-field", "pair=support.operations:PairField"]) == 0
    assert Storage(path, {"pair": PairField}, True).open_index().fields["image"].index.is_usable


def test_explain_and_the_commands_say_how_to_make_a_missing_index(data, indexed, capsys):
    find_index(indexed).unlink()
    command = f"ffcv-bridge index {indexed.path}"

    assert command in repr(make_loader(indexed, [CROP]).explain())
    assert "index" not in repr(make_loader(data.small, [CROP]).explain())  # It has no JPEGs.
    assert main(["inspect", indexed.path]) == 0
    assert command in capsys.readouterr().out
    assert main(command.split()[1:]) == 0
    assert "Intact JPEGs: 20. With seek points: 16." in capsys.readouterr().out
    assert not make_loader(indexed, [CROP]).explain().notes


@pytest.mark.parametrize("quality", [90, None])
def test_write_makes_the_same_index_as_the_command(tmp_path, quality):
    images = [Image.open(io.BytesIO(jpeg)) for jpeg in make_jpegs()]
    for count in (20, 7):  # The second dataset replaces the first.
        write(
            [(image, 0) for image in images[:count]], path := tmp_path / "a.beton", quality=quality
        )
    written = Path(f"{path}.index").read_bytes()

    assert write_index(path).path.read_bytes() == written
    assert sorted(os.listdir(tmp_path)) == ["a.beton", "a.beton.index"]


@pytest.mark.parametrize("os_cache", [True, False])
@pytest.mark.parametrize(
    "steps",
    [[Decode("RGB"), CROP], [Decode("RGB"), OwnCode()], [Decode("L"), CROP]],
    ids=["compiled", "traced", "grey"],
)
@pytest.mark.parametrize("has_other_formats", [False, True])
def test_files_in_a_bytes_field_give_the_same_pixels(tmp_path, steps, os_cache, has_other_formats):
    files = make_jpegs()
    if has_other_formats:
        Image.fromarray(make_noise(30, 40)).save(png := io.BytesIO(), "PNG")
        files[3:5] = png.getvalue(), encode(make_noise(40, 30), mode="CMYK")
    samples = [(np.frombuffer(file, np.uint8), number) for number, file in enumerate(files)]
    path = tmp_path / "files.beton"
    datasets.write(path, samples, image=fields.BytesField(), label=fields.IntField())
    expected = load(Dataset(path, []), steps)

    assert write_index(path).jpegs == 20 - 2 * has_other_formats
    assert_equal(load(Dataset(path, []), steps, os_cache=os_cache), expected)


def test_a_grey_jpeg_in_a_bytes_field_keeps_its_mode(tmp_path):
    samples = [(np.frombuffer(jpeg := make_jpegs()[3], np.uint8),)]
    write_index(Path(path := datasets.write(tmp_path / "a.beton", samples, a=fields.BytesField())))

    ((images,),) = load_only(path, {"a": [Decode()]})

    assert_same(images[0], np.array(Image.open(io.BytesIO(jpeg))))
