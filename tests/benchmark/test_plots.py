"""Plots, drawn from the results that an earlier release saved."""

import base64
import io
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest
from fontTools.ttLib import TTFont
from matplotlib.figure import Figure

from densenet_efficient.app.cli import main
from densenet_efficient.app.files import figure_bytes

OLD = Path(__file__).with_name("results-of-5ea1a3d.json")  # depths 10 and 16


@pytest.fixture
def saved():
    return json.loads(OLD.read_text())


@pytest.fixture
def redraw(tmp_path):
    def run(saved, suffix="svg", status=0):
        file, plot = tmp_path / "in.json", tmp_path / f"out.{suffix}"
        file.write_text(json.dumps(saved))
        assert main(["benchmark", "--from_json", str(file), "--plot", str(plot)]) == status
        return None if status else plot.read_bytes()

    return run


def texts(svg):
    return [x.text for x in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_an_old_file_is_shown_without_its_process_memory(capsys):
    assert main(["benchmark", "--from_json", str(OLD), "--csv"]) == 0
    header, *rows = capsys.readouterr().out.splitlines()
    assert "tensor MiB" in header and "process" not in header and len(rows) == 4


@pytest.mark.parametrize("axis", ["depth", "growth_rate", "batch_size", "image_size"])
def test_the_axis_is_what_varies(axis, saved, redraw):
    for result, value in zip(saved["results"], (7, 777)):
        workload = result["workload"]
        workload["depth"] = 10
        (workload["architecture"] if axis == "growth_rate" else workload)[axis] = value
    assert {axis.replace("_", " "), "7", "777", "torchvision"} <= {*texts(redraw(saved))}


@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize("count", [1, 2])
def test_running_out_of_memory_is_marked(count, timed, saved, redraw):
    del saved["results"][count:]
    for row in (row for result in saved["results"] for row in result["rows"] if not timed):
        del row["median_seconds"]
    saved["results"][-1]["rows"][1] = {"name": "torchvision", "failure": "out of memory"}
    found = texts(redraw(saved))
    assert any("out of memory" in text for text in found)
    assert ("speed (images/s)" in found) == timed


def test_fonts_are_embedded_and_names_stay_text(saved, redraw):
    saved["results"][0]["workload"]["data"] = name = r"$\no<b>$"
    before = dict(matplotlib.rcParams)
    pdf, svg = redraw(saved, "pdf"), redraw(saved)
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf
    assert f"random weights, images in {name}" in texts(svg)
    font = TTFont(io.BytesIO(base64.b64decode(re.search(rb"base64,([^)]+)", svg)[1])))
    assert {*map(ord, "".join(texts(svg)))} <= font.getBestCmap().keys()
    assert dict(matplotlib.rcParams) == before


@pytest.mark.parametrize("family", ["DejaVu Sans", "DejaVu Serif"])
def test_any_figure_embeds_truetype(family):
    with matplotlib.rc_context({"font.family": family}):
        figure = Figure((1, 1))
        figure.suptitle("cat")
        pdf, svg = figure_bytes(figure, "pdf"), figure_bytes(figure, "svg")
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf
    assert texts(svg) == ["cat"] and f"@font-face{{font-family: '{family}'".encode() in svg


def test_the_caption_states_the_memory_limit(saved, redraw):
    found = texts(redraw(saved | {"settings": {"memory_limit": 2**29}}))
    assert "memory limit 0.5 GiB" in " ".join(found)


def test_damage_that_only_the_plot_meets(saved, redraw, capsys):
    del saved["results"][0]["workload"]["architecture"]["spatial_dims"]
    redraw(saved, status=2)
    assert "not a file that benchmark --json wrote" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "later release"),
        ({"results": [{}]}, "not a file that benchmark --json wrote"),
        ({"results": [{"title": "Deepest", "rows": [{"name": "plain"}]}]}, "another kind"),
    ],
)
def test_what_cannot_be_drawn(change, message, saved, redraw, capsys):
    redraw(saved | change, status=2)
    assert message in capsys.readouterr().err


def test_redrawing_measures_nothing(capsys):
    assert main(["benchmark", "--from_json", str(OLD), "--rounds", "3"]) == 2
    assert "--rounds does not apply" in capsys.readouterr().err
