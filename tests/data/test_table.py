import gzip
import re

import numpy as np
import pytest
from PIL import Image

from densenet_efficient.data import locator, sheet
from densenet_efficient.data.config import DataConfig
from densenet_efficient.data.images import ImageReader
from densenet_efficient.data.prepare import load_data
from densenet_efficient.data.sources import open_source, relabel
from densenet_efficient.data.table import read_table
from densenet_efficient.errors import InputError

CLEAN = "file,Œdema,Mass\nscans/0.png,1,0\nscans/1.png,,1\nscans/2.png,0,-1\n"
LABELS = [[1, 0], [-1, 1], [0, -1]]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    for folder in ("scans", "a", "b"):
        (root / folder).mkdir()
    for index in range(40):
        Image.new("L", (4, 4), index).save(root / f"scans/{index}.png")
    for folder in "ab":
        Image.new("L", (4, 4)).save(root / folder / "twin.png")
    return root


@pytest.fixture
def read(root):
    def read(content, **flags):
        path = root / "labels.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        source = read_table(path, DataConfig(**flags))
        source.check()
        return source

    return read


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16")),
        *(CLEAN.replace(",", mark) for mark in (";", "\t", " , ", "|")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", ",,\n,,,,\n\n")),
        "sep=;\n" + CLEAN.replace(",", ";").replace(";1", ";1,0"),
        "Study of 2024, final\nexported,today,by me\n\n" + CLEAN,
        CLEAN.replace(",1", ",1.0").replace(",0", ",0.0E+00").replace(",,", ",NaN,"),
        CLEAN.replace(",1", ",TRUE").replace(",0", ",No"),
        CLEAN.replace(",1", ",\uff11").replace("-1", "\u22121.0"),
        CLEAN.replace("scans/", "").replace(".png", ".0").replace("file", "image_id"),
        CLEAN.replace("scans/", "scans\\"),
        CLEAN.replace("scans/", "C:\\study\\scans\\"),
        CLEAN.replace("scans/", "").replace("png", "PNG"),
        CLEAN.replace("scans/", "").replace(".png", "").replace("file", "image_id"),
        "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
        "".join(line + ",café\n" for line in CLEAN.splitlines())
        .encode()
        .replace(b"\xc3\xa9", b"\xe9"),
    ],
)
def test_a_table_as_spreadsheets_save_it(read, root, content):
    source = read(content)
    assert source.classes == ["Œdema", "Mass"] and source.train.labels.tolist() == LABELS
    assert source.train.paths == [str(root / "scans" / f"{index}.png") for index in range(3)]


def test_an_excel_workbook(root):
    book = pytest.importorskip("openpyxl").Workbook()
    rows = (["0.png", 1, False], ["1.png", None, 1.0], ["2.png", 0, -1])
    for row in (["A title"], [], ["file", "Œdema", "Mass"], *rows):
        book.active.append(row)
    book.save(root / "labels.xlsx")
    assert read_table(root / "labels.xlsx", DataConfig()).train.labels.tolist() == LABELS


def test_a_column_of_classes_keeps_its_order(read):
    source = read("path,age,Label\n0.png,1,dog\n1.png,0,cat\n2.png,1,Dog \n")
    assert (source.classes, source.train.labels.tolist()) == (["dog", "cat"], [0, 1, 0])
    assert {"read 'Dog' as 'dog'", "columns not used: age"} <= set(source.notes)


def test_a_first_file_without_its_extension_is_not_the_header(read):
    source = read("Study,2024\nscan,kind\n0,a\n1,b\n2.png,a\n3.png,b\n")
    assert (source.classes, source.train.labels.tolist()) == (["a", "b"], [0, 1, 0, 1])


@pytest.mark.parametrize(
    ("top", "labels"),
    [("", ""), ("file\n", ""), ("0\n", ""), ("My scans\nscan\n", ""), ("scan,kind\n", ",{}")],
)
def test_no_row_is_lost_above_the_first_extension(root, top, labels):
    names = ["4", "scans/1", "2.png", "3"]
    rows = "".join(f"{name}{labels.format(kind)}\n" for name, kind in zip(names, "wxyz"))
    (root / "mixed.csv").write_text(top + rows)
    assert sheet.Sheet(root / "mixed.csv").columns[0].cells == names


@pytest.mark.parametrize(
    ("cells", "message", "flags", "classes"),
    [
        (["a", "b", "NA"], "row 4: label is 'NA'.*--blank", {"blank": "unknown"}, ["a", "b"]),
        (["0", "1", ""], "--blank unknown", {"blank": "unknown"}, ["0", "1"]),
        (["a", "b", "?"], "--blank unknown", {"blank": "unknown"}, ["a", "b"]),
        (["a|b", "No Finding", ""], "--blank 0", {"blank": 0}, ["a", "b"]),
        (["EU", "NA"], "--blank class", {"blank": "class"}, ["EU", "NA"]),
        (["a", "b", ""], "--blank unknown", {"blank": "unknown"}, ["a", "b"]),
        (["-1", "0", "1"], "--uncertain class", {"uncertain": "class"}, ["-1", "0", "1"]),
        (["-1", "1"], "--uncertain", {"uncertain": 0}, ["label"]),
        (["a", "a|b", "-1"], "--uncertain", {"uncertain": "unknown"}, ["a", "b"]),
        (["a", "b", "b; a"], '--label_separator ";"', {"label_separator": ";"}, ["a", "b"]),
        (["a", "b", "a,b"], '--label_separator ","', {"label_separator": ","}, ["a", "b"]),
        (["a", "b", "['a', 'b']"], "a list", {"label_separator": ","}, ["a", "b"]),
        (["2 0", "2", "0"], '"space"', {"label_separator": " "}, ["0", "2"]),
        (["a b", "b c", "c a"], '"space"', {"label_separator": "space"}, ["a", "b", "c"]),
        (["cat", "cat."], "but for a mark", {"label_separator": "none"}, ["cat", "cat."]),
        (["a;b", "c"], "separator none", {"label_separator": "none"}, ["a;b", "c"]),
        (["[1, 1]", "[0, 1]"], "multi-hot", {"label_separator": "none"}, ["[1, 1]", "[0, 1]"]),
        (["0 1 1", "1 0 0"], "multi-hot", {"label_separator": "none"}, ["0 1 1", "1 0 0"]),
    ],
)
def test_a_doubtful_label_stops_until_a_flag_settles_it(read, cells, message, flags, classes):
    content = table("file,label", *(f'"{cell}"' for cell in cells))
    with pytest.raises(InputError, match=message):
        read(content)
    assert read(content, **flags).classes == classes


@pytest.mark.parametrize(
    "cells",
    [
        ["tench, Tinca tinca", "tench", "b"],
        ["grey cat", "grey dog", "black cat", "black dog"],
        ["cancer", "not cancer"],
        ["T-shirt/top", "Ankle boot", "Shirt"],
        ["HER2+", "HER2-", "ER+"],
        ["0.5", "1.5", "2.5"],
    ],
)
def test_names_that_share_words_are_classes(read, cells):
    assert read(table("file,label", *(f'"{cell}"' for cell in cells))).classes == cells


def test_a_column_of_lists(read):
    source = read("Image Index,Finding Labels\n0.png,Mass|Edema\n1.png,No Finding\n2.png,Edema\n")
    assert source.classes == ["Mass", "Edema"]
    assert source.train.labels.tolist() == [[1, 1], [0, 0], [0, 1]]


@pytest.mark.parametrize(("name", "labels"), [("label", [1, 0]), ("pneumonia", [[1], [0]])])
def test_one_column_of_ones_and_zeros(read, name, labels):
    assert read(f"file,{name}\n0.png,1\n1.png,0\n").train.labels.tolist() == labels


def test_flags_name_what_cannot_be_inferred(read):
    content = "scan,mask,kind,a b\n0.png,1.png,x,1\n2.png,3.png,y,0\n"
    with pytest.raises(InputError, match="--image_column"):
        read(content)
    with pytest.raises(InputError, match=r"kind, a b.*--label_columns"):
        read(content, image_column="scan")
    assert read(content, image_column="scan", label_columns="kind").classes == ["x", "y"]
    assert read(content, image_column="scan", label_columns=["A_B"]).classes == ["a b"]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("Title\n\n" + CLEAN.replace("1.png", "x.png"), {}, "row 5: no file scans/x.png"),
        (CLEAN.replace("scans/1", "other/1"), {}, "row 3: no file other/1.png"),
        (CLEAN.replace("scans/1", "twin"), {}, "row 3: twin.png could be"),
        ("scan,label\n0.pgn,a\n1.png,a\n2.png,b\n", {}, "row 2: no file 0.pgn"),
        ("id,label\nx,a\n1,b\n", {}, "row 2: no file x"),
        (CLEAN.replace("0,-1", "0,maybe"), {}, "row 4: Mass is 'maybe'"),
        (CLEAN.replace("0,-1", "0,2"), {}, "row 4: Mass is '2'"),
        (CLEAN.replace("0,-1", "0,1,1"), {}, "row 4: '1' is in a column with no name"),
        (CLEAN.replace("Œdema", "mass"), {}, "two columns are named"),
        (CLEAN.replace("Mass\n", "Mass\n-,0/1,0/1\n"), {}, "row 2: no file -"),
        (CLEAN.replace(",1,0", ',"1,0'), {}, "row 2: not valid CSV"),
        (CLEAN.encode("cp1252"), {}, "'CSV UTF-8'"),
        (CLEAN.partition("\n")[2], {}, "must name the columns"),
        (CLEAN, {"group_column": "mas"}, "--group_column: "),
        ("file,label\n0.png,a\n1.png,\n", {}, "row 3: label is ''"),
        ("file,weight\n0.png,70.5\n1.png,70.5\n", {}, "cannot tell which columns"),
        ("file,label,split\n0.png,a,train\n1.png,b,tset\n", {}, "row 3: split is 'tset'"),
        ("x,a\n1,b\n2,a\n3,a\n", {}, "lacks a header"),
        ("a/,0\nb/,1\n", {}, "lacks a header"),
        ("file,label,patient\n0.png,a,7\n1.png,b,\n", {}, "row 3: patient is ''"),
        ("file,Mass,Edema,train\n0.png,1,0,1\n1.png,0,1,0\n", {}, "--split_column"),
        ("", {}, "names no image file"),
    ],
)
def test_a_fault_is_named_with_its_row(read, content, flags, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(content, **flags)


def numbers(split):
    return set(split.images[:, 0, 0, 0].tolist())


def test_a_split_column_is_honoured(root):
    names = ["Train", "train", "val", "TEST"]
    rows = [f"{n}.png,{'ab'[n % 3 > 0]},{names[n % 4]}" for n in range(40)]
    (root / "split.csv").write_text("\n".join(["file,label,set", *rows]))
    _, data = load_data(DataConfig(data=root / "split.csv"))
    assert (numbers(data.valid), numbers(data.test)) == ({*range(2, 40, 4)}, {*range(3, 40, 4)})
    assert len(data.train) == 20


def test_a_group_stays_in_one_split(root):
    patients = np.random.default_rng(0).integers(12, size=40)
    rows = [f"{n}.png,{'ab'[n % 2]},p{patients[n]}" for n in range(40)]
    (root / "groups.csv").write_text("\n".join(["file,label,patient", *rows]))
    held_out = set()
    for seed in range(5):
        flags = {"data": root / "groups.csv", "valid_size": 10, "seed": seed}
        _, data = load_data(DataConfig(**flags))
        train, valid = ({patients[n] for n in numbers(x)} for x in (data.train, data.valid))
        assert not train & valid and 7 <= len(data.valid) <= 13 and len(data.train) >= 27
        held_out.add(frozenset(valid))
    assert len(held_out) > 2
    assert any("12 groups from column patient" in note for note in data.notes)
    assert not load_data(DataConfig(**flags, group_column="none"))[1].groups


@pytest.mark.parametrize(
    ("name", "cell", "grouped"),
    [
        *((name, "{}", True) for name in ("Patient ID", "MRN", "subject_id", "anon_patient_no")),
        *((name, "HAM_{}", True) for name in ("lesion_id", "case", "StudyInstanceUID", "PID")),
        *((name, "{}", True) for name in ("patient_idx", "patient.id", "PatientID_x", "mrn_hash")),
        *((name, "{}", False) for name in ("Patient Age", "site", "pT")),
    ],
)
def test_which_columns_name_patients(read, name, cell, grouped):
    source = read(table(f"file,label,{name}", *(f"a,{cell.format(n // 2)}" for n in range(20))))
    assert len(set(source.groups.values())) == 10 * grouped


def test_one_file_named_like_a_patient_does_not_displace_a_column(tmp_path):
    for name in ("P1010001_a", "b", "c"):
        Image.new("L", (4, 4)).save(tmp_path / f"{name}.png")
    (tmp_path / "t.csv").write_text("file,lesion_id,label\nP1010001_a,7,a\nb,7,a\nc,8,b")
    assert list(read_table(tmp_path / "t.csv", DataConfig()).groups.values()) == ["7", "7", "8"]


def test_a_patient_in_a_path_is_the_same_as_in_a_column(tmp_path):
    for value, name in enumerate(("a", "b", "new/a/patient007_1")):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        Image.new("L", (4, 4), value).save(tmp_path / f"{name}.png")
    (tmp_path / "t.csv").write_text("file,patient,label\na.png,7,a\nb.png,8,b")
    with pytest.raises(InputError, match="the test split: 7"):
        load_data(DataConfig(data=tmp_path / "t.csv", test_data=tmp_path / "new"))


def test_valid_data_is_never_a_test_split(root):
    (root / "one.csv").write_text(table("file,label", *"ab"))
    rows = "file,split,label\n7.png,test,a\n9.png,train,a"
    config = DataConfig(data=root / "one.csv", valid_data=root / "two.csv")
    (root / "two.csv").write_text(rows + "\n8.png,val,b")
    assert numbers(load_data(config)[1].valid) == {8}
    (root / "two.csv").write_text(rows)
    with pytest.raises(InputError, match="no validation split"):
        load_data(config)


def test_a_patient_goes_before_a_lesion_and_a_finding_is_neither(read):
    rows = (f"{n},{n // 4},{n % 2},{n // 2 % 2}" for n in range(8))
    source = read(table("file,lesion_id,patient_id,lesion,person", *rows))
    assert (source.classes, len(set(source.groups.values()))) == (["lesion", "person"], 2)


def test_a_finding_that_no_list_names_is_absent(read):
    source = read("file,labels\nscans/0.png,Mass|Edema\nscans/1.png,Mass\n")
    found = relabel(source.train, source, ["Edema", "Hernia", "Mass"], multi_label=True)
    assert found.labels.tolist() == [[1, 0, 1], [0, 0, 1]]


@pytest.mark.parametrize(
    ("names", "cells", "splits"),
    [
        ("is_test", ["0", "1"], ["train", "test"]),
        ("Is Valid", ["False", "True"], ["train", "valid"]),
        ("is_train", ["yes", "no"], ["train", "test"]),
        ("is_training_image", ["1", "0"], ["train", "test"]),
        ("set", ["train", "val2017", "test_a"], ["train", "valid", "test"]),
        ("holdout", ["", "x"], ["train", "test"]),
        ("is_train,is_val,is_test", ["1,0,0", "0,1,0", "0,0,1"], ["train", "valid", "test"]),
    ],
)
def test_a_yes_no_column_may_be_the_split(read, root, names, cells, splits):
    source = read(table(f"file,Mass,Edema,{names}", *(f"1,0,{cell}" for cell in cells)))
    expected = {split: [str(root / f"scans/{n}.png")] for n, split in enumerate(splits)}
    assert {name: x.paths for name, x in source.splits.items()} == expected
    assert source.classes == ["Mass", "Edema"]


def test_a_signed_tiff_of_8_bits_keeps_its_order(tmp_path):
    values = np.array([[-128, -3], [0, 127]], np.int8)
    Image.fromarray(values.view(np.uint8)).save(tmp_path / "a.tif", tiffinfo={339: 2})
    assert ImageReader(2, 1).read(str(tmp_path / "a.tif")).flatten().tolist() == [0, 125, 128, 255]


def table(header, *cells):
    return "\n".join([header, *(f"scans/{n}.png,{cell}" for n, cell in enumerate(cells))])


def test_a_gzipped_table(root, monkeypatch):
    path, packed = root / "labels.csv.gz", gzip.compress((CLEAN + "\n" * 1000).encode())
    path.write_bytes(packed)
    assert open_source(DataConfig(data=path))[1].train.labels.tolist() == LABELS
    path.write_bytes(packed[:-9])
    with pytest.raises(InputError, match="not a whole gzip file"):
        read_table(path, DataConfig())
    path.write_bytes(packed)
    monkeypatch.setattr(sheet, "MAX_BYTES", 500)
    with pytest.raises(InputError, match="too large"):
        read_table(path, DataConfig())


@pytest.mark.parametrize(
    ("flags", "labels"),
    [
        ({"blank": "unknown", "uncertain": "unknown"}, [[1, -1], [-1, 0], [-1, -1]]),
        ({"blank": 0, "uncertain": "unknown"}, [[1, 0], [-1, 0], [0, 0]]),
        ({"blank": 0, "uncertain": 1}, [[1, 0], [1, 0], [0, 0]]),
        ({"blank": 1, "uncertain": 0}, [[1, 1], [0, 0], [1, 1]]),
    ],
)
def test_blank_and_uncertain_cells(read, flags, labels):
    content = table("file,a,b", "1.0,", "-1.0,0.0", ",NaN")
    with pytest.raises(InputError, match=r"(?s)in a, b\..*--blank 0.* in a\..*--uncertain 0"):
        read(content)
    assert read(content, **flags).train.labels.tolist() == labels


def test_a_tick_is_a_one(read):
    source = read(table("file,a,b", "x,1", ",0", "X,0"), blank=0)
    assert source.train.labels.tolist() == [[1, 1], [0, 0], [1, 0]]


@pytest.mark.parametrize(
    ("cells", "classes", "labels"),
    [
        (["1", "0", "10", "2"], ["0", "1", "2", "10"], [1, 0, 3, 2]),
        (["1.00E+01", "\uff11", "10", "1"], ["1", "10"], [1, 0, 1, 0]),
        (["Mass", "\uff2d\uff41\uff53\uff53", "1e5"], ["Mass", "1e5"], [0, 0, 1]),
        (["yes", "no"], ["no", "yes"], [1, 0]),
        (["1.0", "1", "0"], ["0", "1"], [1, 1, 0]),
        (["401.1", "250.00", "250.0"], ["250.0", "250.00", "401.1"], [2, 1, 0]),
        (["grey\xa0cat", "grey cat", "dog"], ["grey cat", "dog"], [0, 0, 1]),
        (["1.0", "0.0"], ["0.0", "1.0"], [1, 0]),
        (
            ["\"['a, b', ' c']\"", "[]", "['c']", ""],
            ["a, b", "c"],
            [[1, 1], [0, 0], [0, 1], [-1, -1]],
        ),
        (['"[""a"", ""b""]"', "['b' 'a']"], ["a", "b"], [[1, 1], [1, 1]]),
    ],
)
def test_classes_by_their_spelling(read, cells, classes, labels):
    source = read(table("file,label", *cells))
    assert (source.classes, source.train.labels.tolist()) == (classes, labels)


def test_a_note_in_an_unnamed_column(read):
    assert read(table("file,label,", "a,", "b,ask the author")).classes == ["a", "b"]


@pytest.mark.parametrize(
    ("header", "cell", "flags", "message"),
    [
        ("kind,a,b", lambda n: f"{'xyz'[n % 3]},{n % 2},0", {}, 'columns "kind" or .* "a,b"'),
        ("weight,site", lambda n: f"{n + 0.5},{'xy'[n % 2]}", {}, "--label_columns"),
        ("a,b,c", lambda n: f"{n % 2},0,{'present' * (n % 2)}", {}, "--label_columns"),
        ("a,b,c", lambda n: f"{n % 2},0,{n / 50}", {}, "--label_columns"),
        ("grade,a,b", lambda n: f"{n % 5},{n % 2},0", {}, "--label_columns"),
        ("label,a", lambda n: f"x,{n % 2 if n != 3 else '?'}", {}, "--label_columns"),
        ("a,b", lambda n: f"{n % 2},{n % 2 if n != 3 else '?'}", {}, "row 5: b is '.'"),
        ("label,diagnosis", lambda n: "x,y", {}, "--label_columns"),
        ("months", lambda n: 7 * n % 190, {"label_columns": "months"}, "like measurements"),
        ("age", lambda n: 30 + n % 12, {"label_columns": "age"}, "like measurements"),
        ("target", lambda n: 0.1 + n % 6, {}, "like measurements"),
    ],
)
def test_a_doubtful_reading_stops(read, header, cell, flags, message):
    with pytest.raises(InputError, match=message):
        read(table(f"file,{header}", *map(cell, range(40))), **flags)


def test_many_numbered_classes_are_no_measurements(read):
    assert len(read(table("file,label", *(n % 12 * 3 for n in range(40)))).classes) == 12


@pytest.mark.parametrize(
    ("header", "rows", "classes", "labels"),
    [
        ("class_name", ["Mass", "No finding", "Edema"], ["Mass", "Edema"], [[1, 1], [0, 0]]),
        ("Target", ["1", "0", "1"], ["0", "1"], [1, 0]),
        ("a,b,c", ["0,,0", "0,0,", "1,,"], ["a", "b", "c"], [[1, -1, 0], [0, 0, -1]]),
    ],
)
def test_rows_that_name_one_file_are_one_image(read, header, rows, classes, labels):
    lines = map("{},{}".format, ["file", "0.png", "1.png", "scans/0.png"], [header, *rows])
    content, differ = "\n".join(lines), rows[0] != rows[2]
    if differ:
        with pytest.raises(InputError, match=r"rows 2, 4.*--merge_rows"):
            read(content)
    source = read(content, merge_rows=differ, blank="unknown" if "," in header else None)
    assert (source.classes, source.train.labels.tolist()) == (classes, labels)


def test_an_image_with_rows_in_two_splits_is_held_out(read):
    source = read("file,label,split\n0.png,a,train\n1.png,b,train\n0.png,a,test\n")
    assert (source.train.labels.tolist(), source.test.labels.tolist()) == ([1], [0])
    assert "1 images have rows in two splits, and are held out" in source.notes


def write_patients(root, count):
    """Two studies each, of two views."""
    for number in range(4 * count):
        folder = root / f"files/p{1000 + number // 4}/s{5000 + number // 2}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), number).save(folder / f"view{number % 2}.png")
    return [path.relative_to(root).as_posix() for path in sorted(root.rglob("*.png"))]


def test_finding_namesakes_takes_work_in_proportion_to_the_rows(tmp_path, monkeypatch):
    paths, calls, parts = write_patients(tmp_path, 20), [], locator._parts
    monkeypatch.setattr(locator, "_parts", lambda path: calls.append(path) or parts(path))
    (tmp_path / "t.csv").write_text("Path,label\n" + "".join(f"v1.0/{x},a\n" for x in paths))
    found = read_table(tmp_path / "t.csv", DataConfig()).train.paths
    assert found == [str(tmp_path / path) for path in paths] and len(calls) < 3 * len(paths)


def test_patients_in_the_paths(tmp_path):
    rows = [f"{path},{'ab'[n % 2]}" for n, path in enumerate(write_patients(tmp_path, 6))]
    (tmp_path / "t.csv").write_text("\n".join(["Path,label", *rows]))
    _, data = load_data(DataConfig(data=tmp_path / "t.csv", valid_size=7))
    assert len(data.valid) == 8 and len({n // 4 for n in numbers(data.valid)}) == 2
    with pytest.raises(InputError, match="matches nothing in files/p1000"):
        load_data(DataConfig(data=tmp_path / "t.csv", group_pattern="patient"))


def test_a_row_may_name_a_studys_folder(tmp_path):
    paths = write_patients(tmp_path, 3)
    rows = [f"{1000 + n // 2},{5000 + n},{n % 2},1" for n in range(6)]
    (tmp_path / "t.csv").write_text("\n".join(["subject_id,study_id,Mass,Edema", *rows]))
    source = read_table(tmp_path / "t.csv", DataConfig())
    assert source.train.paths == [str(tmp_path / path) for path in paths]
    assert source.train.labels[:, 0].tolist() == [0, 0, 1, 1] * 3
    assert len(set(source.groups.values())) == 3
    by_study = read_table(tmp_path / "t.csv", DataConfig(group_column="none")).groups
    assert len(set(by_study.values())) == 6
    before = load_data(DataConfig(data=tmp_path / "t.csv"))[1].fingerprint
    moved = tmp_path.rename(tmp_path.with_name(tmp_path.name + "-moved"))
    assert load_data(DataConfig(data=moved / "t.csv"))[1].fingerprint == before


def test_a_group_by_its_spelling(read):
    source = read(table("file,label,p", "a,100", "a,1.00E+02", "a,0100", "a,N/A"), group_column="p")
    assert list(source.groups.values()) == ["100"] * 3


def test_skip_missing_counts_what_it_leaves_out(tmp_path):
    paths = write_patients(tmp_path, 2)
    (tmp_path / paths[0]).unlink()
    (tmp_path / paths[1]).write_text("not an image")
    rows = [f"{path},{'ab'[n % 2]}" for n, path in enumerate(paths)]
    (tmp_path / "t.csv").write_text("\n".join(["file,label", *rows]))
    with pytest.raises(InputError, match="--skip_missing"):
        load_data(DataConfig(data=tmp_path / "t.csv"))
    _, data = load_data(DataConfig(data=tmp_path / "t.csv", skip_missing=True))
    assert sorted(data.train.images[:, 0, 0, 0].tolist()) == [*range(2, 8)]
    assert data.train.labels.tolist() == (data.train.images[:, 0, 0, 0] % 2).tolist()
    assert re.findall(r"skipped 1 of \d \w+", "".join(data.warnings)) == [
        "skipped 1 of 8 rows",
        "skipped 1 of 7 images",
    ]


@pytest.mark.parametrize("split", ["test", "valid"])
@pytest.mark.parametrize("kind", ["table", "list", "folder"])
def test_other_data_is_matched_by_name_and_never_trained_on(root, tmp_path, kind, split):
    (root / "own.csv").write_text(table("file,label", *"ababab"))
    other = root / "other.txt"
    other.write_text("4.png\n5.png\n" if kind == "list" else "file,label\n5.png,B\n4.png,A\n")
    if kind == "folder":
        other = tmp_path
        for name, value in {"A": 4, "B": 5}.items():
            (other / name).mkdir()
            Image.new("L", (4, 4), value).save(other / name / "x.png")
    _, data = load_data(DataConfig(data=root / "own.csv", **{f"{split}_data": other}))
    held = data.splits[split]
    assert (held.images[:, 0, 0, 0].tolist(), held.labels.tolist()) == ([4, 5], [0, 1])
    assert numbers(data.train) == {0, 1, 2, 3} and any("left out 2" in x for x in data.notes)


def test_namesakes_in_two_folders_need_a_root_for_each_table(tmp_path):
    for value, name in enumerate(("train/0", "train/1", "other/0", "other/1")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4), value).save(tmp_path / f"{name}.png")
    (tmp_path / "a.csv").write_text("id,label\n0,a\n1,b")
    (tmp_path / "b.csv").write_text("id,label\n0,b\n1,a")
    flags = {"data": tmp_path / "a.csv"}
    with pytest.raises(InputError, match="--image_root"):
        load_data(DataConfig(**flags))
    assert numbers(load_data(DataConfig(**flags, exclude="other"))[1].train) == {0, 1}
    flags |= {"image_root": tmp_path / "train", "test_data": tmp_path / "b.csv"}
    with pytest.raises(InputError, match="--test_image_root"):
        load_data(DataConfig(**flags))
    _, data = load_data(DataConfig(**flags, test_image_root=tmp_path / "other"))
    assert (numbers(data.train), numbers(data.test)) == ({0, 1}, {2, 3})


def test_a_listed_test_image_in_a_val_folder_counts_once(tmp_path):
    for value, name in enumerate(("train/a/0", "train/b/1", "val/a/2", "val/b/3")):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("L", (4, 4), value).save(tmp_path / f"{name}.png")
    (tmp_path / "list.txt").write_text("3.png\n")
    _, data = load_data(DataConfig(data=tmp_path, test_data=tmp_path / "list.txt"))
    assert (len(data.test), numbers(data.test), numbers(data.valid)) == (1, {3}, {2})


@pytest.mark.parametrize(("test_data", "expected"), [("list.txt", {1}), ("more", {2})])
def test_test_data_is_scored_once_the_training_images_are_gone(tmp_path, test_data, expected):
    for value, name in enumerate(("data/val/a/0", "data/val/b/1", "more/b/2")):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("L", (4, 4), value).save(tmp_path / f"{name}.png")
    (tmp_path / "list.txt").write_text("1.png\n")
    _, source = open_source(DataConfig(data=tmp_path / "data", test_data=tmp_path / test_data))
    name, examples = source.held_out()
    found = {Image.open(path).getpixel((0, 0)) for path in examples.paths}
    assert (name, found, set(examples.labels.tolist())) == ("test", expected, {1})


@pytest.mark.parametrize("findings", [False, True])
def test_folds_are_stratified_and_cover_each_group_once(root, findings):
    cells = (f"{n // 2},{int(n < 8)}" + f",{n % 2}" * findings for n in range(40))
    (root / "folds.csv").write_text(
        table("file,patient," + ("a,b" if findings else "label"), *cells)
    )
    flags = {"data": root / "folds.csv", "group_column": "patient", "folds": 4}
    folds = [load_data(DataConfig(**flags, fold=n, seed=n, image_size=4 + n))[1] for n in range(4)]
    assert sorted(n for data in folds for n in numbers(data.valid)) == [*range(40)]
    for data in folds:
        assert not {n // 2 for n in numbers(data.valid)} & {n // 2 for n in numbers(data.train)}
        assert len(data.valid) == 10 and sum(n < 8 for n in numbers(data.valid)) == 2


def test_validation_that_lacks_a_class_is_warned_of(root):
    (root / "t.csv").write_text(table("file,label,split", "a,train", "b,train", "a,val"))
    (warning,) = load_data(DataConfig(data=root / "t.csv"))[1].warnings
    assert "validation split lacks images of b" in warning


def test_groups_shared_with_relative_test_data_stop_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("one/a/p1", "one/b/p2", "two/a/p2", "two/b/p3"):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("L", (4, 4)).save(f"{name}.png")
    with pytest.raises(InputError, match="the training and the test split: 2"):
        load_data(DataConfig(data="one", test_data="two", group_pattern=r"p\d"))


@pytest.mark.parametrize("splits", [("train", "test"), ("train", "val"), ("val", "test")])
def test_a_patient_in_two_of_the_tables_splits_stops_the_run(root, splits):
    cells = ["a,1,train", "b,2,train", f"a,007,{splits[0]}", f"b,7.0,{splits[1]}"]
    (root / "t.csv").write_text(table("file,label,patient,split", *cells))
    with pytest.raises(InputError, match=r"split: 7\. .*--group_column none"):
        load_data(DataConfig(data=root / "t.csv"))


def test_test_data_without_groups_or_with_other_splits_is_said(root):
    (root / "one.csv").write_text(table("file,patient,label", "1,a", "2,b", "3,a", "4,b"))
    (root / "two.csv").write_text("file,split,label\n7.png,test,a\n8.png,val,b\n9.png,train,a")
    data = load_data(DataConfig(data=root / "one.csv", test_data=root / "two.csv"))[1]
    assert "test images name no patients" in data.warnings[0]
    assert any("without the 2 of its other splits" in note for note in data.notes)


def test_all_problems_are_reported_at_once(root):
    rows = ["1,train,,1", "1,test,,0", "2,train,1,?"]
    (root / "broken.png").write_text("no image")
    content = (
        table("file,patient,split,a,b", *rows) + "\ngone.png,3,train,,0\nbroken.png,4,train,,0"
    )
    (root / "t.csv").write_text(content)
    signs = ["5 problems", "b is '.'", "--blank", "gone.png", "the test split: 1", "broken.png"]
    with pytest.raises(InputError, match="(?s)" + ".*".join(signs)):
        load_data(DataConfig(data=root / "t.csv"))
    (root / "broken.png").unlink()


@pytest.mark.parametrize(
    "cells", [["[1, 0]", "[0, 1]"], ["[1, 0, 0]", "[0, 0, 1]"], ["[1. 0. 0.]", "[0. 1. 0.]"]]
)
def test_one_hot_cells_are_classes(read, cells):
    source = read(table("file,label", *(f'"{cell}"' for cell in cells)))
    assert (source.classes, source.train.labels.tolist(), source.warnings) == (cells, [0, 1], [])


@pytest.mark.parametrize(("uncertain", "merged"), [("unknown", -1), (0, 0), (1, 1)])
def test_an_uncertain_row_outranks_only_an_absent_one(read, uncertain, merged):
    content = "file,a,b,c,d\nscans/0.png,0,-1,-1,0\nscans/0.png,-1,0,1,"
    assert read(content, uncertain=uncertain, merge_rows=True).train.labels.tolist() == [
        [merged, merged, 1, 0]
    ]
