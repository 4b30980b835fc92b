"""`ffcv-bridge write`, on tables and lists of paths."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from source_files import JPEGS, NAMES, OUT, read_classes, save_table
from support.stored import list_types, read_bytes, read_values

TABLE = "image,label\n001.jpg,dog\nb.1.JPG,007\nsub/é.jpeg,NA\n"


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace(",", ";"),
        TABLE.replace(",", "\t"),
        TABLE.replace("image,label", ' Image , "LABEL"'),
        TABLE.replace("\n", ",,\n\n,,,\n"),
        'Labels; "final", 2024\n\n' + TABLE,
        "label;image\ndog;001\n007;b.1\nNA;sub\\é",
    ],
    ids=["plain", "mark", "semicolons", "tabs", "header", "empty rows", "title", "ids"],
)
def test_spreadsheet_variants_give_the_same_dataset(write, text):
    assert write(save_table(text)) == ""

    assert read_bytes(OUT) == JPEGS
    assert (read_values(OUT, "label"), read_classes()) == ([2, 0, 1], ["007", "NA", "dog"])


@pytest.mark.parametrize(
    ("options", "labels", "classes"),
    [
        ("--label-column cat", [10, 2], None),
        ("--label-column big_dog", [0.5, 1.0], None),
        ("--label-column CAT --label-column big_dog", [[10, 0.5], [2, 1]], ["Cat", "Big Dog"]),
        ("--label-column tags --label-separator |", [[1, 1], [0, 0]], ["a", "b"]),
    ],
)
def test_options_choose_a_tables_columns(write, options, labels, classes):
    Path("t.csv").write_text("id,Cat,Big Dog,tags,note\n001,10,0.5,b|a,t.jpg\nb.1,2,1,,7\n")
    fields = "--field image --field label --field note"

    write(f"t.csv --images photos --image-column id {fields} {options}")

    assert np.array(read_values(OUT, "label")).tolist() == labels
    assert (read_bytes(OUT), read_values(OUT, "note")) == (JPEGS[:2], ["t.jpg", "7"])
    assert read_classes() == classes if classes else not Path("out.classes.json").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE + "\ngone.jpg,cat", "Row 6 of photos/t.csv cannot be read: FileNotFoundError"),
        (TABLE + "gone,cat", "Row 5 of photos/t.csv cannot be read: FileNotFoundError: there is"),
        (TABLE + ",cat", "Row 5 of photos/t.csv has no 'image'"),
        ("001.jpg 1 0 1", "--label-separator"),
        ("001.jpg,1,0", "more cells than the columns"),
        ("gone.jpg 1", "check --images"),
        (TABLE + "001.jpg,a,b", "Row 5 of photos/t.csv has more cells"),
        (TABLE + '001.jpg,"a\n001.jpg,b', "Row 5 of photos/t.csv has a quoted label, but"),
        (TABLE + '001.jpg,"a,b\n001.jpg,b', "Row 5 of photos/t.csv is not valid CSV"),
        (TABLE.encode("cp1252"), "is not UTF-8"),
        ("image;label\n001.jpg;0,5", "Row 2 of photos/t.csv has '0,5'"),
        ("image,caption\n001.jpg,a dog", "pass --field image --field caption"),
        ("file;label\n001.jpg;a", "has no column 'image', only ['file', 'label']"),
        ("image,label,Label\n001.jpg,a,b", "two columns named 'label'"),
        ("", "has no column 'image'"),
    ],
)
def test_a_bad_table_gets_one_line_with_the_cause(write, text, message):
    assert message in write(save_table(text), fails=True)


@pytest.mark.parametrize("option", ["", "--label-separator |"])
def test_columns_of_true_and_false_are_flags(write, option):
    table = save_table("image,a,b\n001,TRUE,FALSE\nb.1,False,1\n")

    assert write(f"{table} --label-column a --label-column b {option}") == ""

    assert np.array(read_values(OUT, "label")).tolist() == [[1, 0], [0, 1]]


def test_columns_of_yes_and_no_are_refused(write):
    table = save_table("image,a,b\n001,yes,no\nb.1,no,yes\n") + " --label-column a --label-column b"

    assert "must hold TRUE, FALSE or numbers" in write(table, fails=True)
    assert "are not class names" in write(f"{table} --label-separator |", fails=True)


@pytest.mark.parametrize(
    ("arguments", "text", "labels"),
    [
        ("photos/t.csv", "image,label\n001,sub\nb.1,7", [2, 1]),
        ("photos/t.csv", "image,label\n001,7", [1]),
        ("photos/t.csv", "image,label\n001,2", [2]),
        ("photos/t.csv --label-separator |", "image,label\n001,sub\nb.1,", [[0, 0, 1], [0, 0, 0]]),
        ("photos/t.csv --label-column sub --label-column 7", "image,sub,7\n001,3,4", [[0, 4, 3]]),
        ("photos --skip-unreadable", "", [2]),
    ],
)
def test_classes_are_numbered_as_in_another_split(write, arguments, text, labels):
    write(save_table("image,label\n001,7\n001,007\n001,sub"))
    save_table(text)

    write(f"{arguments} --classes {OUT}")

    assert np.array(read_values(OUT, "label")).tolist() == labels
    assert read_classes() == ["007", "7", "sub"]


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ("", [1, 1, 0]),
        ("--label-separator ;", [[0, 1], [0, 1], [1, 0]]),
        ("--classes decomposed.json", [0, 0, 1]),
    ],
)
def test_a_class_may_have_composed_and_decomposed_accents(write, options, labels):
    rows = map(",".join, zip(NAMES, ["\xe9", "e\u0301", "f"], strict=True))
    Path("photos/t.csv").write_text("\n".join(["image,label", *rows]), "utf-8")
    Path("decomposed.json").write_text(json.dumps(["e\u0301", "f"]))

    assert write(f"photos/t.csv {options}") == ""

    np.testing.assert_equal(read_values(OUT, "label"), labels)


def write_captions(write, text):
    write(f"{save_table(text)} --field image --field caption")
    return read_values(OUT, "caption")


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize("path", ["001.jpg", "001"])
@pytest.mark.parametrize(
    "captions",
    [
        ['"A sign', "a dog", 'a nail of 5"', "a cat"],
        ['"Stop" on a sign', '"Go"'],
        ["a dog", '"never closed'],
    ],
)
def test_a_quote_that_does_not_quote_is_text(write, delimiter, path, captions):
    lines = ["image,caption", *(f"{path},{caption}" for caption in captions)]

    assert write_captions(write, "\n".join(lines).replace(",", delimiter)) == captions


def test_quotes_do_not_join_two_cells(write):
    assert write_captions(write, 'image\tcaption\tnote\n001\t"A sign\t5"') == ['"A sign']


@pytest.mark.parametrize("dialect", ["excel", "excel-tab", "unix"])
@pytest.mark.parametrize("order", [1, -1])
def test_quoted_cells_are_read_as_they_were_written(write, dialect, order):
    captions = ['"Stop", it says', "two\nlines,\tand\nmore, still", "x" * 200_000]
    rows = [("image", "caption"), *zip(NAMES, captions, strict=True)]
    csv.writer(file := io.StringIO(), dialect).writerows(row[::order] for row in rows)

    assert write_captions(write, file.getvalue()) == captions


@pytest.mark.parametrize(
    ("cells", "labels", "classes"),
    [
        (".5 1e5 -2. +3 1E-1", [0.5, 1e5, -2, 3, 0.1], None),
        ("1  NA 2", [1, np.nan, np.nan, 2], None),
        ("b  a", [1, -1, 0], ["a", "b"]),
        ('"a\n" a "b\r\n"', [0, 0, 1], ["a", "b"]),
        ("10 2 A B", [0, 1, 2, 3], ["10", "2", "A", "B"]),
        ("02 01 10 11 12", [1, 0, 2, 3, 4], ["01", "02", "10", "11", "12"]),
    ],
)
def test_a_column_of_labels_holds_numbers_or_class_names(write, cells, labels, classes):
    write(save_table("image,label\n" + "".join(f"001,{cell}\n" for cell in cells.split(" "))))

    np.testing.assert_equal(read_values(OUT, "label"), labels)
    assert read_classes() == classes if classes else not Path("out.classes.json").exists()


@pytest.mark.parametrize(
    "cells", ["0.5|?", "1|2|3|unknown", "5%|10%", "1 000|5", "\u22121|2", "cat|Cat"]
)
def test_doubtful_class_names_must_be_listed(write, cells):
    table = save_table("image,label\n" + "".join(f"001,{cell}\n" for cell in cells.split("|")))
    Path("names.json").write_text(json.dumps(cells.split("|")))

    assert "with --classes" in write(table, fails=True)

    write(f"{table} --classes names.json")
    assert read_values(OUT, "label") == list(range(cells.count("|") + 1))


def test_numeric_tags_are_their_own_positions(write):
    write(save_table("image,label\n001,2|11\n001,0|10\n001,") + " --label-separator |")

    tags = [np.flatnonzero(vector).tolist() for vector in read_values(OUT, "label")]
    assert (tags, read_classes()) == ([[2, 11], [0, 10], []], list(map(str, range(12))))


@pytest.mark.parametrize("option", ["", "--label-separator |"])
def test_empty_cells_in_several_label_columns_are_nan(write, option):
    table = save_table("image,a,b\n001,1,\nb.1,,FALSE\n")

    write(f"{table} --label-column a --label-column b {option}")

    np.testing.assert_equal(np.array(read_values(OUT, "label")), [[1, np.nan], [np.nan, 0]])


def test_a_column_of_numbers_that_stays_text_is_reported(write):
    assert "'0,5' in 'weight'" in write(save_table("image;label;weight\n001;a;1\n001;b;0,5"))

    assert read_values(OUT, "weight") == ["1", "0,5"]


def test_every_column_is_stored(write):
    rows = ["image,label,Age,id,note,depth,mask", f"001.jpg,a,3,{1 << 59},7,../masks/001.png,1"]

    write(save_table("\n".join([*rows, "001.jpg,b,,,x,../masks/001.png,0"])))

    np.testing.assert_equal(read_values(OUT, "age"), [3, np.nan])
    assert read_values(OUT, "id") == [str(1 << 59), ""]
    assert (read_values(OUT, "note"), read_values(OUT, "mask")) == (["7", "x"], [1, 0])
    assert read_bytes(OUT, "depth") == [Path("masks/001.png").read_bytes()] * 2


def test_a_missing_first_file_does_not_make_a_column_text(write):
    table = save_table("image,label,depth\n001,a,gone.png\n001,b,../masks/001.png")

    assert "there is no image gone.png" in write(table, fails=True)


@pytest.mark.parametrize("gap", [" ", "   ", "\t", ",", ";"])
def test_a_list_needs_no_header(write, gap):
    shutil.copy("photos/b.1.JPG", "photos/my dog.jpg")

    write(save_table(f"\n001.jpg{gap}3\r\nmy dog.jpg{gap}10\nsub/é{gap}0\n"))

    assert (read_bytes(OUT), read_values(OUT, "label")) == (JPEGS, [3, 10, 0])


@pytest.mark.parametrize(
    ("line", "options", "types"),
    [
        ("001.jpg", "", {"label": "Int"}),
        ("001.jpg golden retriever", "", {"label": "Int"}),
        ("001.jpg ../masks/001.png", "", {"mask": "Bytes"}),
        ("001.jpg 1|4", "--label-separator=|", {"label": "NDArray"}),
        ("001.jpg\ta dog", "--field image --field caption", {"caption": "JSON"}),
    ],
)
def test_a_list_without_a_header_is_named_by_its_values_or_by_fields(write, line, options, types):
    write(f"{save_table(line)} {options}")

    assert list_types(OUT) == {"image": "RGBImage", **types}


@pytest.mark.parametrize(
    "listed",
    [
        "é.jpeg",
        "é",
        "e\u0301.JPEG",
        "photos/sub/é.jpeg",
        "/home/zoe/data/sub/é.jpeg",
        "D:\\pictures\\é.jpeg",
        "https://example.com/sub/%C3%A9.jpeg?size=1",
    ],
)
def test_a_file_is_found_as_its_list_names_it(write, listed):
    write(save_table(f"image,label\n{listed},1"))

    assert read_bytes(OUT) == JPEGS[2:]


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ("a.jpg", "fits both"),
        ("/old/cat/b.jpg", "there is no image"),
        ("bird/b.jpg", "there is no image"),
        ("/old/val/b.jpg", "there is no image"),
        ("/old/bird/b.jpg,1\n/old/dog/b.jpg", "one of them is missing"),
    ],
)
def test_another_file_of_the_same_name_is_not_taken(write, listed, message):
    for number, name in enumerate(["cat/a.jpg", "dog/a.jpg", "dog/b.jpg"]):
        Path("photos", name).parent.mkdir(exist_ok=True)
        Path("photos", name).write_bytes(JPEGS[number])

    assert message in write(save_table(f"image,label\n{listed},1"), fails=True)

    write(save_table("image,label\n/old/dog/a.jpg,1\n/old/cat/a.jpg,0"))
    assert read_bytes(OUT) == JPEGS[1::-1]


def test_a_tables_masks_may_have_a_folder_of_their_own(write):
    write(save_table("image,mask\né,é") + " --masks masks --field image --field mask")

    assert read_bytes(OUT, "mask") == [Path("masks/sub/é.png").read_bytes()]


def test_an_empty_cell_does_not_take_the_image_that_is_named_like_the_folder(write):
    shutil.copy("masks/001.png", "masks.png")
    table = save_table("image,label,mask\n001,a,001\n001,b,")

    assert "Row 3 of photos/t.csv cannot be read" in write(f"{table} --masks masks", fails=True)
