"""`write`, on records with any fields."""

import datetime
import json
import os
from pathlib import Path

import ffcv
import numpy as np
import pytest
import torch
from PIL import Image
from support.datasets import encode, make_noise
from support.stored import list_types, read_bytes, read_values

from ffcv_bridge import DataError, Dataset, Decode, Loader, TransformError, write
from ffcv_bridge.beton.writing.indexing import write_index

PIXELS = make_noise(9, 14)
JPEG = encode(PIXELS)
MASK = Image.fromarray(PIXELS[..., 0])


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.jpg").write_bytes(JPEG)
    MASK.save("a.png")
    return Path("out.beton")


def make_record(number):
    return {
        "image": [JPEG, "a.jpg", Path("a.jpg")][number % 3],
        "mask": ["a.png", MASK, JPEG][number % 3],
        "label": ["zebra", "Émeu", "007"][number % 3],
        "count": np.int16(number),
        "score": number and number / 4,
        "caption": f"Zoë's {number}.\0",
        "target": {"boxes": [[0, 1.5, 2, 3]] * number, "crowd": np.bool_(number), "id": None},
        "sixteen_letters_": torch.full((2, 3), number / 2).T,
        "instances": np.ones((number % 4, 40, 50), bool),
        "blob": bytes(range(number)),
    }


@pytest.fixture
def everything(path):
    with pytest.warns(
        UserWarning, match="Sample 2 has a mask of mode RGB, but the first has mode L"
    ):
        write(map(make_record, range(6)), path, fields=list(make_record(0)))
    return path


def test_every_kind_of_value_comes_back(everything):
    records = [make_record(number) for number in range(6)]

    assert list(list_types(everything).values()) == [
        *("RGBImage", "Bytes", "Int", "Int", "Float", "JSON", "JSON", "NDArray", "Bytes", "Bytes")
    ]
    assert read_bytes(everything, "image") == [JPEG] * 6
    assert read_bytes(everything, "mask")[2:4] == [JPEG, Path("a.png").read_bytes()]
    assert read_values(everything, "mask")[1].tobytes() == MASK.tobytes()
    assert read_values(everything, "label") == [1, 2, 0] * 2
    assert json.loads(Path("out.classes.json").read_bytes()) == ["007", "zebra", "Émeu"]
    assert read_bytes(everything, "blob") == [record["blob"] for record in records]
    for name in ("count", "score", "caption", "target"):
        assert read_values(everything, name) == [record[name] for record in records]
    for name in ("sixteen_letters_", "instances"):
        for value, record in zip(read_values(everything, name), records, strict=True):
            np.testing.assert_array_equal(value, np.asarray(record[name]), strict=True)
    assert len(read_bytes(everything, "instances")[3]) < 400


def test_the_index_is_the_one_that_the_index_command_makes(everything):
    written = Path("out.beton.index").read_bytes()

    assert write_index(everything).path.read_bytes() == written


@pytest.mark.slow
def test_stock_ffcv_reads_every_field(everything):
    (batch,) = ffcv.Loader(str(everything), 6, 1)

    values = dict(zip(make_record(0), batch, strict=True))
    assert values["image"].shape == (6, *PIXELS.shape)
    assert values["score"].flatten().tolist() == [number / 4 for number in range(6)]
    assert ffcv.fields.JSONField.unpack(values["target"])[5] == make_record(5)["target"]
    assert values["sixteen_letters_"][3].tolist() == [[1.5, 1.5]] * 3
    assert values["blob"][5].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_stock_ffcv_reads_arrays_of_types_that_numba_or_torch_lacks(path):
    halves = np.float16([0.1, 65504, -6e-8])
    write([{"half": halves, "long": halves.astype(np.longdouble)}] * 2, path)
    assert list_types(path) == {"half": "NDArray", "long": "Bytes"}
    assert read_values(path, "half")[0].dtype == np.float32  # Or else FFCV would hang below.

    ((loaded, _),) = ffcv.Loader(str(path), 2, 1)

    assert loaded.tolist() == [halves.tolist()] * 2


@pytest.mark.parametrize(
    "mode", ["1", "L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "LAB", "I", "I;16", "I;16B", "F"]
)
def test_other_images_keep_their_mode_and_values(path, mode):
    image = Image.frombytes(mode, MASK.size, bytes(range(256)) * 2)
    if mode == "P":
        image.putpalette([0, 0, 0, 255, 0, 0])  # Shorter than its indices need.

    write([(JPEG, image)], path)

    (stored,) = read_values(path, "mask")
    assert (stored.mode, stored.tobytes()) == (mode, image.tobytes())


def test_a_palette_keeps_its_alpha(path):
    image = Image.fromarray(np.dstack([PIXELS, PIXELS[..., 0]])).quantize(16)

    write([(JPEG, image)], path)

    (stored,) = read_values(path, "mask")
    assert stored.tobytes() == image.tobytes()
    np.testing.assert_array_equal(stored.convert("RGBA"), image.convert("RGBA"))


@pytest.mark.parametrize(
    ("record", "options", "types"),
    [
        ((JPEG, "cat"), {}, {"label": "Int"}),
        ((JPEG, "a.png"), {}, {"mask": "Bytes"}),
        ((JPEG, PIXELS[..., 0]), {}, {"mask": "NDArray"}),
        ((JPEG, np.ones(3)), {}, {"label": "NDArray"}),
        ((JPEG, [{"id": 1}]), {}, {"target": "JSON"}),
        ((JPEG, "a.png", True), {"fields": ["image", "a", "b"]}, {"a": "Bytes", "b": "JSON"}),
        ({"file": "a.jpg", "image": "a.jpg"}, {}, {"file": "JSON"}),
        ({"image": JPEG, "label": 1, "a": 0.5}, {"fields": ["image", "a"]}, {"a": "Float"}),
    ],
)
def test_fields_are_named_and_typed_by_the_first_record(path, record, options, types):
    write([record], path, **options)

    assert list(list_types(path).items()) == [("image", "RGBImage"), *types.items()]


def test_a_name_that_is_no_file_is_stored_as_text_with_one_warning(path):
    with pytest.warns(UserWarning, match="stored as text, as there is no file b.png") as caught:
        write([{"image": JPEG, "depth": "b.png"}] * 3, path)

    assert (len(caught), read_values(path, "depth")) == (1, ["b.png"] * 3)


def test_every_key_is_stored_unless_fields_chooses(path):
    record = {"weight": 0.5, "label": 1, "image": JPEG, "day": datetime.date(2020, 1, 2)}

    write([record], path)
    assert Dataset(path)[0] | {"image": JPEG} == record | {"day": "2020-01-02"}

    write([record], path, fields=["image", "label"])
    assert list(list_types(path)) == ["image", "label"]


@pytest.mark.parametrize("values", [[1, None, 2], [None, None, 2], [None, 0.5, None]])
def test_none_among_numbers_is_nan(path, values):
    write([{"a": value, "b": "text"} for value in values], path)

    np.testing.assert_equal(read_values(path, "a"), np.array(values, float))
    index = Path("out.beton.index").read_bytes()
    assert write_index(path).path.read_bytes() == index


def test_the_file_does_not_depend_on_the_number_of_threads(path):
    def write_with(workers):
        write([{"a": value, "b": "text"} for value in [None] * 40 + [1]], path, num_workers=workers)
        return path.read_bytes()

    assert write_with(1) == write_with(16)


@pytest.mark.parametrize(
    ("labels", "numbers", "classes"),
    [
        (["cat\n", "\ufeffcat", " cat\r\n", "a\xa0b", "a  b"], [1, 1, 1, 0, 0], ["a b", "cat"]),
        (["10", "2", "1"], [2, 1, 0], ["1", "2", "10"]),
        (["b", "", "a"], [1, -1, 0], ["a", "b"]),
    ],
)
def test_class_names_are_numbered_as_they_are_read(path, labels, numbers, classes):
    for given in (None, classes):
        written = write([(JPEG, label) for label in labels], path, classes=given)

        assert (read_values(path, "label"), written.classes) == (numbers, classes)


def test_each_key_of_a_dict_of_tensors_becomes_a_field(path):
    targets = [
        {
            "boxes": torch.rand(count, 4),
            "labels": torch.arange(count),
            "masks": torch.ones(count, 9, 14, dtype=torch.bool),
            "image": 7,
        }
        for count in (2, 0, 1)
    ]

    write([(JPEG, target) for target in targets], path)

    assert list(list_types(path)) == ["image", "boxes", "labels", "masks", "target_image"]
    for sample, target in zip(Dataset(path), targets, strict=True):
        for name in ("boxes", "labels", "masks"):
            np.testing.assert_array_equal(sample[name], target[name].numpy(), strict=True)


def test_arrays_within_a_list_keep_their_values(path):
    write([(JPEG, [{"box": torch.tensor([0.5, 2])}])], path)

    assert read_values(path, "target") == [[{"box": [0.5, 2]}]]


def test_a_long_name_is_cut_as_ffcv_cuts_it(path):
    with pytest.warns(UserWarning, match="'conditioning_image' is named 'conditioning_ima'"):
        write([{"image": JPEG, "conditioning_image": MASK}], path)

    assert list(ffcv.reader.Reader(str(path)).handlers) == ["image", "conditioning_ima"]
    assert read_values(path, "conditioning_ima")[0].tobytes() == MASK.tobytes()


@pytest.mark.slow
def test_masks_of_mixed_modes_get_a_remedy_that_keeps_their_ids(path):
    palette = MASK.copy()
    deep = Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 200)
    palette.putpalette(bytes(3 * 256))
    remedy = r"lambda mask: np\.array\(mask, np\.int32\)"

    def load(*steps):
        with Loader(path, 2, 1, pipelines={"image": None, "mask": [Decode(), *steps]}) as loader:
            return next(iter(loader))[0]

    with pytest.warns(UserWarning, match=f"the first has mode P.*{remedy}"):
        write([(JPEG, palette), (JPEG, deep)], path)
    with pytest.raises(TransformError, match=remedy) as caught:
        load()

    assert "Resize" not in str(caught.value)
    np.testing.assert_array_equal(load(lambda mask: np.array(mask, np.int32)), [MASK, deep])


def test_none_may_come_first_in_a_field_of_json(path):
    write([{"a": value} for value in (None, None, "text", 1)], path)

    assert read_values(path, "a") == [None, None, "text", 1]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([(JPEG, "cat"), (JPEG, 1)], "Sample 1 has the label 1. Make it a class name"),
        ([(JPEG, 1), (JPEG, MASK)], r"Sample 1 has the fields \['image', 'mask'\], but the first"),
        ([{"a": 1}, {"a": "b"}], "Sample 1 has the a 'b'. Make it a number"),
        ([{"a": (1 << 60) + 1}, {"a": 0.5}], "would round 1152921504606846977"),
        ([(JPEG, [MASK])], "a field of its own"),
        ([{"größe": 1}], "cannot name a field"),
        ([{"segmentation_mask_1": 1, "segmentation_mask_2": 2}], "would be alike"),
        ([(JPEG, None), (JPEG, None), (JPEG, "cat")], "Sample 2 has the label 'cat'. Sample 0 has"),
        ([{"mask": None}, {"mask": "a.png"}], "Sample 1 has the mask 'a.png'. Sample 0 has None"),
        ([{"a": torch.ones(2).bfloat16()}], "Sample 0 has the a .*NumPy cannot hold it"),
        ([{"a": torch.ones(2)}, {"a": torch.ones(2).bfloat16()}], "Sample 1 has the a .*NumPy"),
        ([{"a": "gone.png"}, {"a": "a.png"}], "Sample 1 has the a 'a.png'. The first record's"),
        ([{"a": np.ma.masked_equal([1, 2], 2)}], "(?s)Sample 0 has the a .*with filled"),
        ([{"a": np.ones(2)}, {"a": np.ma.masked_equal([1, 2], 2)}], "(?s)Sample 1 .*with filled"),
        ([{}], "distinct names"),
    ],
)
@pytest.mark.filterwarnings("ignore:Field 'a' is stored as text")
def test_a_record_that_does_not_fit_is_named_and_never_skipped(path, records, message):
    with pytest.raises(ValueError, match=message):
        write(iter(records), path, on_error="skip")

    assert sorted(os.listdir()) == ["a.jpg", "a.png"]


def test_a_dict_of_columns_is_refused(path):
    with pytest.raises(ValueError, match=r"keys \['image', 'label'\].*a dict for each sample"):
        write({"image": [JPEG], "label": [0]}, path)


def test_unreadable_records_decide_nothing(path):
    records = [None, (b"", "cat"), (JPEG, "gone.png"), (JPEG, "a.png"), (JPEG, JPEG[:-99])]

    with pytest.raises(DataError, match=r"Sample 0 cannot be read.*gone\.png"):
        write(records[2:], path)
    with pytest.warns(UserWarning, match="left out"):
        written = write(iter(records), path, on_error="skip")

    assert (written.samples, written.skipped, written.classes) == (1, 4, None)
    assert read_bytes(path, "mask") == [Path("a.png").read_bytes()]


def test_a_stream_may_have_more_metadata_than_the_room_left_for_it(path):
    numbers = {f"n{n}": n for n in range(7700)}  # Their descriptors nearly fill the first page.
    rows = np.arange(8 << 19, dtype=np.int32).reshape(8, -1)  # These fill more than the next.

    write(({"row": row, **numbers} for row in rows), path)

    assert ffcv.reader.Reader(str(path)).alloc_table["ptr"].argmin() > 0
    np.testing.assert_array_equal(read_values(path, "row"), rows)
    assert read_values(path, "n7699") == [7699] * 8


def test_the_seed_decides_the_shuffled_order(path):
    def shuffle(seed):
        write(({"a": n, "b": str(n)} for n in range(50)), path, shuffle=True, seed=seed)
        order = read_values(path, "a")
        assert read_values(path, "b") == list(map(str, order))
        return order

    assert shuffle(1) == shuffle(1) != shuffle(2) != sorted(shuffle(2)) == list(range(50))


@pytest.mark.parametrize("is_streamed", [False, True])
def test_hugging_face_datasets_keep_their_files_and_classes(path, is_streamed):
    datasets = pytest.importorskip("datasets")

    features = {"image": datasets.Image(), "labels": datasets.ClassLabel(names=["z", "a"])}
    features |= {"file": datasets.Value("string"), "depth": datasets.Image()}
    columns = {"image": [{"bytes": JPEG, "path": None}, {"bytes": None, "path": "a.jpg"}]}
    columns |= {"labels": [1, 0], "file": ["a.png"] * 2, "depth": ["a.png"] * 2}
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))

    written = write(dataset.to_iterable_dataset() if is_streamed else dataset, path)

    assert (read_bytes(path, "image"), written.classes) == ([JPEG] * 2, ["z", "a"])
    assert read_bytes(path, "depth") == [Path("a.png").read_bytes()] * 2
    assert (read_values(path, "labels"), read_values(path, "file")) == ([1, 0], ["a.png"] * 2)

    write(dataset, path, classes=["a", "b", "z"])
    assert read_values(path, "labels") == [0, 2]


def test_hugging_face_classes_may_be_named_by_numbers(path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"label": datasets.ClassLabel(names=[7, 3])})

    written = write(datasets.Dataset.from_dict({"label": [1, 0]}, features), path)

    assert (written.classes, read_values(path, "label")) == (["7", "3"], [1, 0])


HUGGING_FACE_STEPS = {
    "plain": lambda dataset: dataset,
    "stream": lambda dataset: dataset.to_iterable_dataset(),
    "filter": lambda dataset: dataset.to_iterable_dataset().filter(lambda row: row["img"].width),
    "map": lambda dataset: dataset.to_iterable_dataset().map(lambda row: {"label": 1}),
    "typed map": lambda dataset: dataset.to_iterable_dataset().map(
        lambda row: {"img": row["img"].rotate(90, expand=True)}, features=dataset.features
    ),
}


@pytest.mark.filterwarnings("ignore:FFCV keeps only")
@pytest.mark.parametrize("step", HUGGING_FACE_STEPS.values(), ids=HUGGING_FACE_STEPS)
def test_every_image_column_is_what_hugging_face_gives(path, step):
    datasets = pytest.importorskip("datasets")
    exif = Image.Exif()
    exif[0x0112] = 6
    files = [{"bytes": content, "path": None} for content in (encode(PIXELS, exif=exif), JPEG)]
    columns = {"label": [1, 0], "img": files, "image": files[::-1]}
    features = {"label": datasets.Value("int64"), "img": datasets.Image()}
    features = datasets.Features(features | {"image": datasets.Image()})
    dataset = step(datasets.Dataset.from_dict(columns, features))

    write(dataset, path)

    for stored, row in zip(Dataset(path), dataset, strict=True):
        for name in columns:
            np.testing.assert_array_equal(stored[name], row[name])


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [
        (["a", "c"], ["a", "b"], "Sample 1 has the label 'c'. 'c' is not among the given classes"),
        (["a"], ["a", "a"], "'a' is repeated"),
        ([-1, 1, 2], ["a", "b"], "Sample 2 has the label 2. Only the classes 0 to 1"),
        ([0.5], ["a"], "Make it a class's name or number"),
        ([MASK], ["a"], "Sample 0 has no 'label'"),
        (["a"], "ab", "must be a list of names"),
    ],
)
def test_a_label_must_be_among_the_given_classes(path, labels, classes, message):
    with pytest.raises(ValueError, match=message):
        write([(JPEG, label) for label in labels], path, classes=classes, on_error="skip")
