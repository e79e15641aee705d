import gzip
import re

import pytest

from densenet_efficient.app.data import locator, sheet
from densenet_efficient.app.data.config import DataConfig
from densenet_efficient.app.data.prepare import load_data
from densenet_efficient.app.data.sources import open_source
from densenet_efficient.app.data.table import read_table
from densenet_efficient.errors import InputError
from tests.data.tables import table, write_patients

CLEAN = "file,Œdema,Mass\nscans/0.png,1,0\nscans/1.png,,1\nscans/2.png,0,-1\n"
LABELS = [[1, 0], [-1, 1], [0, -1]]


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


def test_a_gzipped_table(root, monkeypatch):
    path, packed = root / "labels.csv.gz", gzip.compress((CLEAN + "\n" * 1000).encode())
    path.write_bytes(packed)
    assert open_source(DataConfig(data=path))[1].train.labels.tolist() == LABELS
    path.write_bytes(packed[:-9])
    with pytest.raises(InputError, match="not an intact gzip file"):
        read_table(path, DataConfig())
    path.write_bytes(packed)
    monkeypatch.setattr(sheet, "MAX_BYTES", 500)
    with pytest.raises(InputError, match="too large"):
        read_table(path, DataConfig())


def test_a_note_in_an_unnamed_column(read):
    assert read(table("file,label,", "a,", "b,ask the author")).classes == ["a", "b"]


def test_finding_namesakes_takes_work_in_proportion_to_the_rows(tmp_path, monkeypatch):
    paths, calls, parts = write_patients(tmp_path, 20), [], locator._parts
    monkeypatch.setattr(locator, "_parts", lambda path: calls.append(path) or parts(path))
    (tmp_path / "t.csv").write_text("Path,label\n" + "".join(f"v1.0/{x},a\n" for x in paths))
    found = read_table(tmp_path / "t.csv", DataConfig()).train.paths
    assert found == [str(tmp_path / path) for path in paths] and len(calls) < 3 * len(paths)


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
