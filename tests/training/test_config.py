import re
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from densenet_efficient import DenseNet
from densenet_efficient.app.training import config_file
from densenet_efficient.app.training.config import KEYS, Config, overlay
from densenet_efficient.app.training.config_file import dump_config, find_config, read_config
from densenet_efficient.errors import InputError
from densenet_efficient.models.presets import block_config

CLEAN = "# café\ndata: my données\nlr: 0.1\ndepth: 40\naugment: false\nmean: [0.5, 0.4, 0.3]\n"
EXPECTED = {"data": "my données", "lr": 0.1, "depth": 40, "augment": False, "mean": (0.5, 0.4, 0.3)}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "c.yaml"

    def read(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_config(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        *(CLEAN.encode(name) for name in ("utf-16-le", "utf-16-be")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(": ", ":\t"),
        CLEAN.replace(": ", ":\xa0"),
        CLEAN.replace("0.1", "1e-1"),
        CLEAN.replace("0.1", "'.1'").replace("40", '"40"'),
        CLEAN.replace("40", "040"),
        CLEAN.replace("40", "40.0"),
        CLEAN.replace("false", "no"),
        CLEAN.replace("false", "'Off'"),
        CLEAN.replace("my données", "\u201cmy données\u201d"),
        CLEAN.replace(" [0.5, 0.4, 0.3]", "\n- 0.5\n- '0.4'\n- 3e-1"),
        f"---\n{CLEAN}...\n",
    ],
)
def test_yaml_as_people_save_it(read, content):
    assert read(content) == EXPECTED


def test_text_stays_text_and_a_legacy_comment_is_harmless(read):
    assert read("data: no\nsave: 010\nefficient: yes") == {
        "data": "no",
        "save": "010",
        "efficient": True,
    }
    assert read("# café\nn-epochs: 3\nweights:".encode("cp1252")) == {
        "n_epochs": 3,
        "weights": None,
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lr: 1\ngrowth_rte: 3", "line 2: unknown key 'growth_rte'; did you mean growth_rate?"),
        ("n_epochs: 1\nn-epochs: 2", "line 2: n_epochs is already set on line 1"),
        ("lr: 0,1", "lr is '0,1'; it must be a number"),
        ("lr: .nan", "lr is '.nan'"),
        ("lr: 1e999", "lr is '1e999'"),
        ("lr: 0", "above 0"),
        ("lr:", "lr is empty"),
        ("depth: 40.5", "whole number"),
        ("depth: yes", "whole number"),
        ("valid_size: 5.000", "without separators"),
        ("schedule: linear", "one of step, cosine"),
        ("lr: [1, 2]", "plain value"),
        ("data: !!python/object/apply:os.getcwd []", "plain value"),
        ("data: café".encode("cp1252"), "save the file as UTF-8"),
        (r'save: "C:\temp"', "without control characters"),
        (r'save: "\UFFFFFFFF"', "not valid YAML"),
        (r'save: "\ud800"', "this locale can encode"),
        ("lr: 'open", "not valid YAML"),
        ("lr: 1\n---\nlr: 2", "expected a single document"),
        (f"```yaml\n{CLEAN}```\n", "found character '`'"),
        ("", "sets no keys"),
        ("lr=0.1", "sets no keys"),
        (b"PK\x03\x04", "special characters are not allowed"),
        pytest.param("lr: " + "[" * 5000, "recursion depth", id="deep"),
        pytest.param("#" * 70_000, "limit is 64 KiB", id="large"),
        ("mean: &a [*a, *a, *a]", "plain value"),
    ],
)
def test_bad_yaml_names_the_file_and_the_cause(read, content, message):
    with pytest.raises(InputError, match=rf"c\.yaml.*{re.escape(message)}"):
        read(content)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.sampled_from([*KEYS, *":-[]{}&*!?|>'\"#%, \n\\\0é", ": ", "1", "e9", "\\U"])))
def test_any_text_is_a_config_or_a_clear_error(read, words):
    try:
        assert set(read("".join(words))) <= set(KEYS)
    except InputError as error:
        assert "c.yaml" in str(error)


@pytest.mark.parametrize(
    "settings", [{"lr": -1}, {"depth": 40.5}, {"seed": None}, {"mean": (2,)}, {"schedule": "x"}]
)
def test_python_callers_get_the_checks_of_flags(settings):
    with pytest.raises(InputError, match=f"^{next(iter(settings))} is .*; it must be"):
        Config(**settings)


def test_a_dumped_config_reads_back(read):
    config = Config(data="/a: b/é #\xa0c ", lr=1e-5, mean=(0.1,), std=(1e-7,), seed=2**63 - 1)
    assert Config(**read(dump_config(config))) == config


@pytest.mark.parametrize(
    ("depth", "bottleneck", "nearest"),
    [(50, True, "46 and 52"), (41, False, "40 and 43"), (4, True, "10"), (1, False, "7")],
)
def test_an_impossible_depth_names_the_nearest(depth, bottleneck, nearest):
    with pytest.raises(InputError, match=f"Nearest valid: {nearest}$"):
        block_config(depth, bottleneck)


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("densenet-40-k12", 1.0),
        ("densenet-100-k12", 7.0),
        ("densenet-100-k24", 27.2),
        ("bc-100-k12", 0.8),
        ("bc-250-k24", 15.3),
        ("bc-190-k40", 25.6),
        ("cifar10-quick", 0.2),
        ("finetune-121", 7.0),
        ("imagenet", 7.0),
        ("chest-xray", 7.0),
    ],
)
def test_shipped_configs_have_the_papers_sizes(name, millions):
    config = Config(**read_config(find_config(name)))
    with torch.device("meta"):
        model = DenseNet(**config.architecture(num_classes=10, in_channels=3))
    assert round(sum(p.numel() for p in model.parameters()) / 1e6, 1) == millions
    stem = 2 * config.growth_rate if name[:8] != "densenet" else 16
    assert model.features.conv0.out_channels == stem


def test_the_defaults_are_the_papers_recipe():
    paper = {"depth": 100, "growth_rate": 12, "bottleneck": True, "n_epochs": 300, "lr": 0.1}
    paper |= {"batch_size": 64, "momentum": 0.9, "weight_decay": 1e-4, "schedule": "step"}
    assert paper.items() <= asdict(Config()).items()


def test_an_installed_package_finds_its_own_configs(tmp_path, monkeypatch):
    shipped = tmp_path / "site" / "densenet_efficient" / "configs" / "demo.yaml"
    shipped.parent.mkdir(parents=True)
    shipped.touch()
    monkeypatch.setattr(config_file, "__file__", str(shipped.parents[1] / "app/training/x.py"))
    monkeypatch.chdir(tmp_path)
    assert find_config("demo") == find_config("configs/demo.yaml") == shipped.resolve()
    with pytest.raises(InputError, match="elsewhere"):
        find_config("elsewhere/demo.yaml")


def test_every_key_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "configs.md").read_text(encoding="utf-8")
    assert [key for key in KEYS if not re.search(rf"(?m)^\|[^|]*`{key}`", page)] == []


def test_each_way_to_name_a_network_replaces_the_others():
    real = Config(model="densenet161")
    assert (real.blocks, real.growth_rate, real.small_inputs) == ((6, 12, 36, 24), 48, False)
    named, custom = overlay({}, {"model": "densenet121"}), {"block_config": (2, 3)}
    assert Config(**overlay(named, custom)).model_name == "DenseNet-BC-13 (k=32)"
    assert Config(**overlay(custom, {"depth": 40})).blocks == (6, 6, 6)
    assert Config(**overlay({"growth_rate": 4, **custom}, {"model": "densenet161"})) == real
    for clash in ({"model": "densenet121", "depth": 40}, {"depth": 40, **custom}):
        with pytest.raises(InputError, match="give"):
            overlay({}, clash)


def test_a_named_network_keeps_its_blocks_without_bottlenecks():
    named, basic = {"model": "densenet121"}, {"bottleneck": False}
    for keys in (overlay({}, named | basic), overlay(overlay({}, named), basic), named | basic):
        config = Config(**keys)
        assert (config.blocks, config.model_name) == ((6, 12, 24, 16), "DenseNet-63 (k=32)")


def test_lists_read_back(read):
    config = Config(label_columns=["a, b", 'c "d"'], window=(-1e3, 400), block_config=[2, 3])
    assert config.label_columns == ("a, b", 'c "d"')
    assert Config(**overlay({}, read(dump_config(config)))) == config
