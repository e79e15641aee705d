import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from densenet_efficient._text import table
from densenet_efficient.app.text import as_cell, from_cell, to_csv


def written(name):
    return list(csv.reader(io.StringIO(to_csv(["name", "n"], [[name, -1]]))))[1]


@pytest.mark.parametrize("name", ["=A1", "+A1", "-x", "@x", " =A1", "-1+1", "\uff1dA1", "'=A1"])
def test_what_a_spreadsheet_would_run_is_marked_as_text(name):
    assert written(name) == ["'" + name, "-1"]


@given(st.text("'=+-1a "))
def test_the_mark_can_be_taken_off_again(name):
    assert from_cell(as_cell(name)) == name


@pytest.mark.parametrize(
    "name",
    [
        *("3", "-1", "+1.5", "-", "++", "50%", "007", "1e5", "3-4", "true", "MARCH1", "1.50", "'x"),
        *("cat", "0001.jpg", 'a, "b"', "x;=1", "T-shirt/top", "café"),
    ],
)
def test_other_names_are_unchanged(name):
    assert written(name) == [name, "-1"]


def test_a_semicolon_is_quoted_in_the_header_and_in_a_row():
    assert to_csv(["a;=1", "n"], [["b;=1", 1], ["c", 2]]) == '"a;=1","n"\n"b;=1",1\nc,2\n'


def test_control_characters_and_undecodable_bytes_are_escaped():
    assert table(["a", "b"], [["\x1b[2J\udcff", "1"]], "<>").splitlines()[1] == r"\x1b[2J\udcff  1"
    assert written("a\n=1")[0] == r"a\n=1"
