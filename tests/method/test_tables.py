import csv
import io
import json
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdcls import InputError
from cdcls.data import DataSpec
from cdcls.data.layouts import list_images

FILES = ["a/1.jpg", "a/2.jpg", "b/1.jpg", "b/é 3.png"]


def touch(root, files):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    touch(folder, [*FILES, "c/2.jpg"])
    return folder


def read(root, content, name="labels.csv", **options):
    (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    listing = list_images(DataSpec(path=str(root / name), **options), as_source=False)
    return [
        (Path(entry.path).relative_to(root).as_posix(), entry.label, entry.group) for entry in listing.entries
    ], listing.problems


@given(
    labels=st.lists(
        st.sampled_from(["NA", "None", "007", "7", "1.0", "a, b", "a;b", 'say "x"', "Größe", "=1+1", "nan"]),
        min_size=4,
        max_size=4,
    ),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]),
    delimiter=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    header=st.sampled_from(
        [("path", "label", "group"), ("File Name", "CLASS", "Patient ID"), ("image_path", "Diagnosis", "lot")]
    ),
    order=st.permutations(range(3)),
    title=st.sampled_from([[], [["Labels, as of May"], []], [["sep=;"]], [["Export", "", ""]]]),
    pad=st.sampled_from(["", " ", "\u00a0"]),
    respell=st.sampled_from(
        [
            str,
            str.upper,
            lambda p: p.replace("/", "\\"),
            lambda p: p[:-4],
            lambda p: f"/home/other/{p}",
            lambda p: f"./{p}",
        ]
    ),
    gaps=st.sampled_from([[], [[]], [["", "", ""]]]),
)
def test_a_table_reads_the_same_however_it_was_saved(
    root, labels, encoding, delimiter, ending, header, order, title, pad, respell, gaps
):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=ending)
    writer.writerows(title)
    for row in [header, *((respell(path), label, "01") for path, label in zip(FILES, labels, strict=True))]:
        writer.writerows([[pad + row[column] + pad for column in order], *gaps])
    assert read(root, text.getvalue().encode(encoding)) == (
        [(path, label, "01") for path, label in zip(FILES, labels, strict=True)],
        [],
    )


@given(
    st.binary(max_size=200) | st.text('ab/1.jpg,;"\n\0', max_size=60).map(lambda text: f"path,label\n{text}".encode())
)
def test_any_bytes_give_images_or_a_message(root, content):
    try:
        assert read(root, content)[0]
    except InputError as error:
        assert "labels.csv" in str(error)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label,class\na/1.jpg,x,y", "'label', 'class' could each hold the label"),
        ("a/1.jpg,x\na/2.jpg,y", "no header"),
        ("path,label\n1.jpg,x", "could be any of"),
        ("path,label\na/1.jpg,x\na/1.jpg,y", "line 2 and line 3"),
        ("path,label\na/1.jpg,x,y", "line 2 has 3 cells"),
        ('path,label\na/1.jpg,"x\na/2.jpg,y\n', "unclosed quote"),
        ("path,label\nz.jpg,x", "none is in"),
    ],
)
def test_an_ambiguous_table_is_told_the_cause(root, content, message):
    with pytest.raises(InputError, match=message):
        read(root, content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("l.txt", "a/1.jpg x\na/2.jpg  x\nb/1.jpg\ty z\nb/é 3.png y z\n"),
        ("l.txt", "x;a/1.jpg\nx;a/2.jpg\ny z;b/1.jpg\ny z;b/é 3.png"),
        ("l.csv", "Findings\n\n,Befund,Breite\na/1.jpg,x,1\na/2.jpg,x,2\nb/1.jpg,y z,3\nb/é 3.png,y z,4"),
        ("l.csv", "id,url,by,choice\n7,/a/1.jpg,1,x\n8,/a/2.jpg,2,x\n9,/b/1.jpg,1,y z\n6,/b/é 3.png,2,y z"),
        ("l.json", json.dumps({"rows": [{"src": path, "is": "x" if "a/" in path else "y z"} for path in FILES]})),
        ("l.json", '{"a/1.jpg": "x", "a/2.jpg": "x", "b/1.jpg": "y z", "b/é 3.png": ["y z"]}'),
    ],
)
def test_columns_are_found_by_their_content(root, name, content):
    labels = ["x", "x", "y z", "y z"]
    assert read(root, content, name) == ([(path, label, None) for path, label in zip(FILES, labels, strict=True)], [])


def test_of_two_likely_columns_none_is_guessed(root):
    content = "a/1.jpg,x,7\na/2.jpg,x,8\nb/1.jpg,y,7\nc/2.jpg,y,8"
    with pytest.raises(InputError, match="the columns '2', '3' could each hold the label"):
        read(root, content)
    assert [label for _, label, _ in read(root, content, label_column="3")[0]] == ["7", "8", "7", "8"]


def test_several_labels_are_not_taken_for_one(root):
    content = '{"file": "a/1.jpg", "label": ["x", "y"]}\n{"file": "a/2.jpg", "label": ["x"]}'
    entries, (problem,) = read(root, content, "l.jsonl")
    assert entries == [("a/2.jpg", "x", None)] and "line 1: a/1.jpg needs exactly one label" in problem


def test_a_coco_file_gives_the_labels_and_not_the_cameras_folders(tmp_path):
    files = ["site1/0.jpg", "site1/1.jpg", "site2/2.jpg", "site2/3.jpg", "site2/4.jpg"]
    touch(tmp_path, files)
    coco = {
        "images": [{"id": number, "file_name": name, "location": name[:5]} for number, name in enumerate(files)],
        "annotations": [{"image_id": i, "category_id": c} for i, c in [(0, 7), (1, 9), (2, 7), (2, 7), (3, 7), (3, 9)]],
        "categories": [{"id": 9, "name": "fox"}, {"id": 7, "name": "deer"}],
    }
    (tmp_path / "annotations.json").write_text(json.dumps(coco))
    listing = list_images(DataSpec(path=str(tmp_path), group_column="location"), as_source=False)
    assert [entry[1:3] for entry in listing.entries] == [("deer", "site1"), ("fox", "site1"), ("deer", "site2")]
    assert "3.jpg needs exactly one label" in listing.problems[0] and "4.jpg has no label" in listing.problems[1]


@pytest.mark.parametrize(
    ("labels", "kept"), [("0 1 2 -1", 3), ("0.0 1.0 1.0 -1.0", 3), ("x y y -1", 3), ("1 1 -1 -1", 4), ("0 1 -1 -2", 4)]
)
def test_minus_one_beside_other_classes_is_no_label(root, labels, kept):
    rows = "".join(f"{path},{label}\n" for path, label in zip(FILES, labels.split(), strict=True))
    entries, problems = read(root, f"path,label\n{rows}")
    assert [label for _, label, _ in entries] == labels.split()[:kept] and len(problems) == 4 - kept


def test_namesakes_are_told_apart_by_their_label(root):
    assert read(root, "file,label\n1.jpg,b\n1.jpg,a")[0] == [("b/1.jpg", "b", None), ("a/1.jpg", "a", None)]


def test_an_excluded_row_is_not_missing(root):
    content = "path,label\na/1.jpg,x\nb/1.jpg,y\nb/gone.jpg,y"
    assert read(root, content, exclude="b") == ([("a/1.jpg", "x", None)], [])


def test_a_missing_file_is_not_replaced_by_its_namesake(root):
    entries, problems = read(root, "path,label\na/1.jpg,x\nb/2.jpg,y\nb/1.jpg,")
    assert entries == [("a/1.jpg", "x", None)]
    assert "line 3: b/2.jpg is missing" in problems[0] and "line 4: b/1.jpg has no label" in problems[1]


def test_columns_encodings_and_splits_can_be_named(root):
    content = "Bild;Befund;label;Los;split\na/1.jpg;да;x;7;train\na/2.jpg;нет;x;8;test".encode("cp1251")
    options = {
        "path_column": "bild",
        "label_column": "Befund",
        "group_column": "Los",
        "encoding": "cp1251",
        "split": "test",
    }
    assert read(root, content, **options)[0] == [("a/2.jpg", "нет", "8")]


SPLIT_FILES = ["train/a/1.jpg", "train/b/2.jpg", "valid/a/3.jpg", "test/b/4.jpg"]


@pytest.mark.parametrize(
    "content",
    [
        "file,label,split\n1,a,train\n2,b,Training\n3,a,val\n4,b,test\ngone,,test",
        "file,label,data set\n1,a,Training\n2,b,Training\n3,a,validation\n4,b,test\ngone,b,",
        "1.jpg,train,a\n2.jpg,train,b\n3.jpg,val,a\n4.jpg,test,b\n1.jpg,train,a\n2.jpg,train,b",
        "file,label\ntrain/a/1.jpg,a\ntrain/b/2.jpg,b\nvalid/a/3.jpg,a\ntest/b/4.jpg,b\ntest/b/gone.jpg,b",
        "file,label\n1,a\n2,b\n3,a\n4,b",
    ],
)
def test_a_table_is_split_by_a_column_or_by_its_images_folders(tmp_path, content):
    touch(tmp_path, SPLIT_FILES)
    assert read(tmp_path, content) == ([(SPLIT_FILES[0], "a", None), (SPLIT_FILES[1], "b", None)], [])
    assert "--split" in list_images(DataSpec(path=str(tmp_path / "labels.csv")), as_source=True).notes[0]
    for split, files in (("val", SPLIT_FILES[2:3]), ("test", SPLIT_FILES[3:]), ("all", SPLIT_FILES)):
        assert [path for path, _, _ in read(tmp_path, content, split=split)[0]] == files


def test_splits_that_have_no_train_are_asked_about(root):
    content = "file,label,split\na/1.jpg,x,0\na/2.jpg,y,1"
    with pytest.raises(InputError, match=r"no 'train' split\. It has 0, 1"):
        read(root, content)
    assert read(root, content, split="1")[0] == [("a/2.jpg", "y", None)]


def test_classes_and_a_splits_own_table_are_not_divided(tmp_path):
    touch(tmp_path, ["train/1.jpg", "test/2.jpg"])
    assert len(read(tmp_path, "file,label,by\ntrain/1.jpg,train,train\ntest/2.jpg,test,bus")[0]) == 2
    assert len(read(tmp_path, "file,label\ntrain/1.jpg,x\ntest/2.jpg,y", "val.csv")[0]) == 2


@pytest.mark.parametrize("name", ["patient_no", "Patient #", "PatientNumber", "subject-code", "case_id", "Lot Nr."])
def test_a_column_that_numbers_patients_or_lots_holds_the_groups(root, name):
    assert read(root, f"file,label,{name}\na/1.jpg,x,7")[0] == [("a/1.jpg", "x", "7")]


def test_a_patient_goes_before_a_lesion(root):
    entries, _ = read(root, "file,label,lesion_id,patient_no\na/1.jpg,x,L1,7\na/2.jpg,x,L2,")
    assert [group for _, _, group in entries] == ["7", "L2"]


def listed(root, content, **options):
    (root / "labels.csv").write_bytes(content)
    return list_images(DataSpec(path=str(root / "labels.csv"), **options), as_source=False)


@pytest.mark.parametrize(
    ("labels", "encoding"),
    [
        (["良品", "傷"], "cp932"),
        (["ok", "不良品"], "cp932"),
        (["ok", "缺陷产品"], "gbk"),
        (["정상", "불량"], "euc-kr"),
        (["ok", "трещина"], "cp1251"),
        (["Öl", "Riss"], "cp1252"),
    ],
)
def test_the_encoding_is_detected_also_far_down_a_table(root, labels, encoding):
    content = "path,label\n" + ",,,,,,,,\n" * 30_000 + f"a/1.jpg,{labels[0]}\na/2.jpg,{labels[1]}\n" * 6
    listing = listed(root, content.encode(encoding))
    assert [entry.label for entry in listing.entries] == labels
    assert repr(labels[1]) in listing.notes[0] and "--encoding" in listing.notes[0]


def test_a_named_encoding_is_obeyed(root):
    content = "path,label\na/1.jpg,猫\na/2.jpg,狗\n".encode("gbk")
    with pytest.raises(InputError, match="is not text in utf-8"):
        listed(root, content, encoding="utf-8")
    named = listed(root, content, encoding="gbk")
    assert [entry.label for entry in named.entries] == ["猫", "狗"] and not named.notes


@pytest.mark.parametrize("text", ["画像,品\na/1.jpg,x", "path,label\n良品.jpg,x"])
def test_an_error_in_a_table_of_another_encoding_names_the_option(root, text):
    with pytest.raises(InputError, match="--encoding"):
        listed(root, text.encode("cp932"))


@pytest.mark.parametrize("labels", [("犬", "猫"), ("Öl", "≥5")])
def test_utf_8_is_never_taken_for_another_encoding(root, labels):
    rows = "".join(f"{path},{label}\n" for path, label in zip(FILES[:2], labels, strict=True))
    listing = listed(root, f"path,label\n{rows * 30}".encode())
    assert tuple(entry.label for entry in listing.entries) == labels and "--encoding" not in str(listing.notes)


def found(root, files, cells, **options):
    """The files that a table's cells are matched to, and how many are missing."""
    touch(root, files)
    entries, problems = read(root, "path,label\n" + "".join(f"{cell},x\n" for cell in cells), **options)
    return [path for path, _, _ in entries], len(problems)


@pytest.mark.parametrize(
    ("files", "cells"),
    [
        (["000.bmp", "010.bmp", "100.bmp"], ["0", "10", "100"]),
        (["1.png", "2.png"], ["001", "002.png"]),
        (["01.png", "02.png"], ["1.0", "2.0"]),
        (["a/01.png", "b/01.png"], ["a/1.png", "b\\1"]),
        (["1.png", "01.png"], ["1", "01"]),
        (["a/p 1.png", "a/p2.png"], ["/data/local-files/?d=a/p%201.png", "/data/local-files/?d=a/p2.png"]),
        (["a b/1.png", "c/1.png"], ["/data/local-files/?d=set%2Fa%20b%2F1.png", "/data/local-files/?d=set/c/1.png"]),
        (["a/é 1.png", "b/é 1.png"], ["s3://bucket/a/%C3%A9%201.png", "https://host/b/%C3%A9%201.png?sig=a/b"]),
        (["p 1.png", "p2.png"], ["/data/upload/3/0a1b2c3d-p%201.png", "p2.png"]),
        (["p%201.png", "p 1.png"], ["p%201.png", "p 1.png"]),
    ],
)
def test_a_file_is_found_by_its_number_or_its_address(tmp_path, files, cells):
    assert found(tmp_path, files, cells) == (files, 0)


def test_another_spelling_never_takes_another_rows_file(tmp_path):
    files = ["01.png", "2.png", "a/other.png", "b/p 1.png"]
    assert found(tmp_path, files, ["1", "01", "02.jpg", "a/p%201.png"]) == (["01.png"], 3)
    with pytest.raises(InputError, match="could be any of"):
        found(tmp_path, ["001.png"], ["1"])


def test_a_workbooks_numbers_read_as_they_are_shown(root):
    book, raw = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Notes"])
    sheet = book.create_sheet("labels")
    for row in [("path", "label"), ("a/1.jpg", 7), ("a/2.jpg", 7.0), ("b/1.jpg", "NA")]:
        sheet.append(row)
    sheet["B2"].number_format = "000"
    book.save(raw)
    assert [label for _, label, _ in read(root, raw.getvalue(), "labels.xlsx")[0]] == ["007", "7", "NA"]


def test_too_many_rows_are_refused(root):
    with pytest.raises(InputError, match="more than 2,000,000 rows"):
        read(root, "path,label\n" + "a,b\n" * 2_001_000)
