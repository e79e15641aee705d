import re
from pathlib import Path

import numpy as np
import pytest

from densenet_efficient import explain
from tests.support import library

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{name}-{number}")
    for name in (
        "README.md",
        "docs/usage.md",
        "docs/function.md",
        "docs/weights.md",
        "docs/convert.md",
        "docs/inference.md",
    )
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(encoding="utf-8"), re.DOTALL)
    )
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_examples_run(code):
    exec(code, {"__name__": "example"})


@pytest.mark.slow
def test_the_monai_loop_trains_on_volumes(tmp_path, monkeypatch):
    nibabel, _ = library("nibabel"), library("monai")
    monkeypatch.chdir(tmp_path)
    Path("scans").mkdir()
    for number, values in enumerate(np.random.default_rng(0).random((4, 12, 10, 8), "float32")):
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), f"scans/{number}.nii.gz")
    page, names = (ROOT / "docs/data.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert {x.route for x in explain(names["model"], names["batch"]["image"])} == {"fused"}
    assert all(x.grad.isfinite().all() for x in names["model"].parameters())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
