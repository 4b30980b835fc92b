"""A damaged file gives a `DataError`, or a result if the damage is undetectable. Never a crash."""

import os
import resource
import shutil
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torchvision.transforms as T
from ffcv.fields.decoders import (
    CenterCropRGBImageDecoder,
    RandomResizedCropRGBImageDecoder,
    SimpleRGBImageDecoder,
)
from ffcv.loader import OrderOption
from ffcv.reader import Reader
from ffcv.types import ALLOC_TABLE_TYPE, HeaderType
from support.loading import assert_same, collect, in_python, make_loader
from support.operations import PairField

from ffcv_bridge import DataError, Loader, PipelineError
from ffcv_bridge.beton.reading.handle import FileHandle

CUSTOM = {"pair": PairField}


def open_copy(path, folder):
    """Return a copy of a dataset, with writable views of its parts."""
    copy = str(shutil.copy(path, folder))
    reader = Reader(copy, CUSTOM)
    file = np.memmap(copy)
    start = HeaderType.itemsize + reader.field_descriptors.nbytes
    return SimpleNamespace(
        path=copy,
        file=file,
        header=file[: HeaderType.itemsize].view(HeaderType),
        metadata=file[start : start + reader.metadata.nbytes].view(reader.metadata.dtype),
        table=file[reader.header["alloc_table_ptr"] :].view(ALLOC_TABLE_TYPE),
    )


def find_bytes(dataset, index):
    _, pointer, size = dataset.table[dataset.table["sample_id"] == index][0].tolist()
    return dataset.file[pointer : pointer + size]


def set_metadata(**values):
    def damage(dataset, index):
        for name, value in values.items():
            dataset.metadata["f0"][name][index] = value

    return damage


def zero(start, stop):
    def damage(dataset, index):
        content = find_bytes(dataset, index)
        content[int(start * len(content)) : int(stop * len(content))] = 0

    return damage


def shorten(dataset, index):
    dataset.table["size"][dataset.table["sample_id"] == index] -= 100


DAMAGE = {
    "all-zero": (zero(0, 1), "Not a JPEG"),
    "zero-middle": (zero(0.7, 0.9), "Corrupt JPEG"),
    "zero-end": (zero(0.9, 1), "Premature end"),
    "short": (shorten, "Premature end"),
    "pointer": (set_metadata(data_ptr=1 << 60), "does not point at data"),
    "mode": (set_metadata(mode=7), "unknown storage mode"),
    "raw": (set_metadata(mode=1), "disagrees with the size"),
    "wider": (set_metadata(width=999), "32 x 32 pixels, but its metadata says 32 x 999"),
    "narrower": (set_metadata(width=2), "metadata says 32 x 2"),
    "huge": (set_metadata(width=60_000, height=60_000), "limit of 250,000,000 pixels"),
}
DECODERS = {
    "ours": lambda: [T.RandomCrop(8), in_python(T.ColorJitter(0.4))],
    "simple": lambda: [SimpleRGBImageDecoder()],
    "random-crop": lambda: [RandomResizedCropRGBImageDecoder((8, 8))],
}


@pytest.mark.slow
@pytest.mark.parametrize("build", DECODERS.values(), ids=DECODERS)
@pytest.mark.parametrize(("damage", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_sample_is_named_or_skipped(data, tmp_path, build, damage, cause):
    dataset = open_copy(data.small_jpeg.path, tmp_path)
    damage(dataset, 37)

    with pytest.raises(DataError, match=f"Sample 37 of .*small_jpeg.beton.*{cause}.*skip"):
        collect(make_loader(dataset, build()))

    loader = make_loader(dataset, build(), on_error="skip")
    with pytest.warns(UserWarning, match=f"Sample 37 .*{cause}.*left out") as caught:
        epochs = [collect(loader), collect(loader)]
    assert len(caught) == 1
    expected = collect(make_loader(data.small_jpeg, build()))
    del expected[37]
    assert list(epochs[0]) == list(epochs[1]) == list(expected)
    assert_same(np.stack(list(epochs[0].values())), np.stack(list(expected.values())))


@pytest.mark.parametrize("steps", [[T.CenterCrop(8)], [CenterCropRGBImageDecoder((8, 8), 0.1)]])
def test_damage_that_shows_only_below_the_crop_is_found(data, tmp_path, steps):
    dataset = open_copy(data.photos.path, tmp_path)
    zero(0.2, 0.25)(dataset, 9)

    with pytest.raises(DataError, match="Sample 9 "):
        collect(make_loader(dataset, steps))


@pytest.mark.filterwarnings("ignore:Sample")
@pytest.mark.parametrize("os_cache", [True, False])
def test_whole_batches_can_be_skipped_even_the_first(data, tmp_path, os_cache):
    dataset = open_copy(data.small_jpeg.path, tmp_path)
    for index in range(10):
        (zero(0, 1) if index > 4 else set_metadata(mode=9))(dataset, index)
    loader = make_loader(
        dataset, [in_python(T.ColorJitter())], 4, on_error="skip", os_cache=os_cache
    )

    assert [labels.tolist() for _, labels in loader][:2] == [[10, 11], [12, 13, 14, 15]]
    assert loader.filter("image", lambda _: True).indices.tolist() == list(range(10, 100))


def cut_to(size):
    return lambda content: content[:size]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (cut_to(0), "it is empty"),
        (cut_to(10), "only 10 bytes"),
        (cut_to(3000), "truncated"),
        (cut_to(-5), "truncated"),
        (cut_to(-48), "does not point at data"),
        (lambda content: b"\xff\xd8" + content[2:], "header of version 2"),
        (lambda content: b"text, not data\n" * 9, "header of version 2"),
        (lambda content: content[:16] + bytes(8) + content[24:], "truncated|not have finished"),
        (lambda content: content[:-8] + b"\xff" * 8, "points outside the file"),
    ],
)
def test_a_damaged_file_is_refused(data, tmp_path, change, cause):
    path = tmp_path / "broken.beton"
    with open(data.small.path, "rb") as file:
        path.write_bytes(change(file.read()))

    with pytest.raises(DataError, match=f"broken.beton.*({cause})"):
        Loader(path, 4)


@pytest.mark.parametrize("os_cache", [True, False])
def test_a_file_truncated_between_epochs_is_refused(data, tmp_path, os_cache):
    path = shutil.copy(data.small.path, tmp_path)
    loader = Loader(path, 4, os_cache=os_cache)
    with open(path, "r+b") as file:
        file.truncate(5000)

    with pytest.raises(DataError, match="changed or removed"):
        list(loader)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_any_damage_gives_a_result_or_a_data_error(data, tmp_path, seed):
    random = np.random.default_rng(seed)
    if seed % 2:
        dataset = open_copy(data.mixed.path, tmp_path)
        pipelines = {"image": [T.RandomResizedCrop(8), T.ToTensor()]}
    else:
        dataset = open_copy(data.everything, tmp_path)
        pipelines = {"pair": None}
    parts = [part.view(np.uint8) for part in (dataset.header, dataset.metadata, dataset.table)]
    parts += [find_bytes(dataset, 0)[:700], find_bytes(dataset, 3), find_bytes(dataset, 6)]
    parts += [dataset.file[24:70], dataset.file[3147:3460]]  # Descriptors of an image and an array.
    outcomes = set()

    for _ in range(80):
        part = parts[random.integers(len(parts))]
        original = part.copy()
        part[random.integers(len(part), size=random.integers(1, 4))] = random.integers(256)
        arguments = {
            "os_cache": random.random() < 0.7,
            "order": random.choice(list(OrderOption)),
            "on_error": random.choice(["raise", "skip"]),
        }
        try:
            with warnings.catch_warnings(action="ignore"):
                list(
                    Loader(dataset.path, 4, pipelines=pipelines, custom_fields=CUSTOM, **arguments)
                )
            outcomes.add("result")
        except DataError:
            outcomes.add("refused")
        except PipelineError as error:  # A damaged name or type looks just like the user's mistake.
            assert "is not in the dataset" in str(error) or "custom type" in str(error)  # noqa: PT017
        part[:] = original

    assert outcomes == {"result", "refused"}


@pytest.mark.slow
def test_a_subclass_of_a_decoder_is_checked_too(data, tmp_path):
    class Decoder(SimpleRGBImageDecoder):
        pass

    dataset = open_copy(data.small_jpeg.path, tmp_path)
    zero(0, 1)(dataset, 37)

    with pytest.warns(UserWarning, match="Sample 37 "):
        assert set(range(100)) - set(
            collect(make_loader(dataset, [Decoder()], on_error="skip"))
        ) == {37}


def test_a_rewritten_file_is_refused_but_a_touched_one_is_not(data, tmp_path):
    dataset = open_copy(data.small.path, tmp_path)
    loader = make_loader(dataset, [])
    os.utime(dataset.path, (1, 1))
    assert len(collect(loader)) == 100

    dataset.metadata["f1"] += 1
    os.utime(dataset.path, (2, 2))

    with pytest.raises(DataError, match="changed or removed"):
        collect(loader)


@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_touched_file_may_be_replaced_or_deleted(data, tmp_path, is_replaced):
    dataset = open_copy(data.small.path, tmp_path)
    loader = make_loader(dataset, [])
    os.utime(dataset.path, (1, 1))
    os.remove(dataset.path)
    if is_replaced:
        shutil.copy(data.paged.path, dataset.path)

    assert_same(np.stack(list(collect(loader).values())), np.stack(data.small.images))


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_a_dataset_that_is_no_file_is_refused(tmp_path, make):
    make(tmp_path / "a.beton")

    with pytest.raises(DataError, match="is a folder or a special file"):
        Loader(tmp_path / "a.beton", 4)


def test_file_bytes_are_never_taken_for_python_objects(data, tmp_path):
    path = tmp_path / "objects.beton"
    with open(data.everything, "rb") as file:
        path.write_bytes(file.read().replace(b"<i8", b"<O8", 1))

    with pytest.raises(DataError, match="Python objects"):
        Loader(path, 4, custom_fields=CUSTOM)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("change", ["cut", "overwritten"])
def test_a_file_that_changes_within_an_epoch_never_gives_other_pixels(
    data, tmp_path, change, on_error
):
    dataset = open_copy(data.paged.path, tmp_path)
    seen = {}
    batches = iter(make_loader(dataset, [], 2, os_cache=False, on_error=on_error))
    next(batches)

    if change == "cut":
        os.truncate(dataset.path, 3 << 21)
    else:
        with open(dataset.path, "r+b") as file:
            file.seek(1 << 21)
            file.write(bytes(10 << 21))

    with pytest.raises(DataError, match="changed or removed"):  # noqa: PT012
        for batch in batches:
            seen |= collect([batch])
    assert all(np.array_equal(image, data.paged.images[index]) for index, image in seen.items())


def test_a_short_read_is_a_data_error(data, tmp_path):
    file = FileHandle(str(shutil.copy(data.small.path, tmp_path)), {})
    os.truncate(file.path, 5000)

    with pytest.raises(DataError, match="changed or removed"):
        file.read_into(np.empty(2000, np.uint8), 4000)


@pytest.mark.parametrize("os_cache", [True, False])
def test_an_epoch_needs_no_free_file_descriptor(data, os_cache):
    loader = make_loader(data.paged, [T.CenterCrop(400)], os_cache=os_cache)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)

    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        images = collect(loader)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    assert_same(np.stack(list(images.values())), np.stack(data.paged.images))


@pytest.mark.parametrize("seed", range(8))
def test_our_page_cache_gives_the_bytes_of_the_file_in_any_order(data, seed):
    random = np.random.default_rng(seed)
    indices = random.integers(48, size=60)
    indices = np.sort(indices) if seed % 2 else indices
    options = {"indices": indices, "os_cache": False, "batches_ahead": seed % 4}

    for images, labels in make_loader(data.paged, [], int(random.integers(1, 9)), **options):
        assert_same(images.numpy(), np.stack([data.paged.images[label] for label in labels]))
