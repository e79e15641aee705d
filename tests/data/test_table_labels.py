import pytest

from densenet_efficient.app.data.sources import relabel
from densenet_efficient.errors import InputError
from tests.data.tables import table


def test_a_column_of_classes_keeps_its_order(read):
    source = read("path,age,Label\n0.png,1,dog\n1.png,0,cat\n2.png,1,Dog \n")
    assert (source.classes, source.train.labels.tolist()) == (["dog", "cat"], [0, 1, 0])
    assert {"read 'Dog' as 'dog'", "columns not used: age"} <= set(source.notes)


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
        (["cat", "cat."], "only in punctuation", {"label_separator": "none"}, ["cat", "cat."]),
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


def test_a_finding_that_no_list_names_is_absent(read):
    source = read("file,labels\nscans/0.png,Mass|Edema\nscans/1.png,Mass\n")
    found = relabel(source.train, source, ["Edema", "Hernia", "Mass"], multi_label=True)
    assert found.labels.tolist() == [[1, 0, 1], [0, 0, 1]]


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
