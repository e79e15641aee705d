"""Every public name documents its arguments and its result, and has an example that runs."""

import doctest
import inspect
import re

import pytest

import densenet_efficient
from densenet_efficient import DenseNet, nn

METHODS = "forward_features", "forward_head", "forward_intermediates", "reset_classifier"
PUBLIC = {
    **{name: getattr(densenet_efficient, name) for name in densenet_efficient.__all__},
    **{f"nn.{name}": getattr(nn, name) for name in nn.__all__},
    **{f"DenseNet.{name}": getattr(DenseNet, name) for name in METHODS},
}


def docstring(name):
    """`inspect.getdoc` would accept a docstring that is inherited from torch."""
    return inspect.cleandoc(PUBLIC[name].__doc__ or "")


def section(name, title):
    found = re.search(rf"^(?:{title}):\n((?: +.*\n|\n)+)", docstring(name) + "\n", re.MULTILINE)
    return found[1].rstrip() if found else ""


def parameters(value):
    function = value.__init__ if inspect.isclass(value) else value
    if inspect.ismethoddescriptor(function):  # the constructor of `object` or of an exception
        return set()
    return set(inspect.signature(function).parameters) - {"self"}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_documented_arguments_are_those_of_the_signature(name):
    documented = re.findall(r"^ {4}\**(\w+): +\S", section(name, "Args"), re.MULTILINE)
    assert set(documented) == parameters(PUBLIC[name])


@pytest.mark.parametrize("name", [name for name in PUBLIC if not inspect.isclass(PUBLIC[name])])
def test_a_function_documents_its_result(name):
    assert section(name, "Returns|Yields")


@pytest.mark.parametrize("name", [name for name in PUBLIC if hasattr(PUBLIC[name], "forward")])
def test_a_module_documents_its_shapes(name):
    assert section(name, "Shape")


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(docstring(name), {}, name, None, None)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    result = runner.run(example)
    assert result.attempted > 0
    assert result.failed == 0
