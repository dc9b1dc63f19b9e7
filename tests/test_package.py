import re
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

import jumar
from tests.support.cli import modules_after


def test_importing_and_asking_for_help_load_no_torch():
    code = "from jumar import LLM\nfrom jumar.cli.main import parse\nparse(['bench', 'model'])"
    assert not modules_after(code) & {"torch", "transformers", "pydantic"}


def test_generating_loads_no_package_that_it_does_not_need(tiny_model):
    code = f"import jumar\njumar.LLM({str(tiny_model)!r}).chat([dict(role='user', content='a')])"
    assert not modules_after(code) & {"transformers", "pydantic", "llguidance"}


def test_every_exported_name_resolves():
    assert all(getattr(jumar, name) and name in dir(jumar) for name in jumar.__all__)
    with pytest.raises(AttributeError):
        jumar.LLm  # noqa: B018


def test_the_version_is_the_distributions():
    project = (Path(__file__).parents[1] / "pyproject.toml").read_text()
    assert re.search(r'^version = "(.*)"', project, re.MULTILINE)[1] == jumar.__version__


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("jumar", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)
