import ast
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


def test_no_pattern_needs_python_3_11():
    """Python 3.10 has no possessive quantifiers or atomic groups, and no linter looks for them."""
    patterns = [
        call.args[0].value
        for path in Path(jumar.__file__).parent.rglob("*.py")
        for call in ast.walk(ast.parse(path.read_text()))
        if isinstance(call, ast.Call) and getattr(getattr(call.func, "value", None), "id", None) == "re"
        if call.args and isinstance(call.args[0], ast.Constant) and isinstance(call.args[0].value, str)
    ]
    operators = {pattern: re.sub(r"\\.|\[(\\.|[^\]])+\]", "a", pattern) for pattern in patterns}
    assert (
        patterns
        and [pattern for pattern, own in operators.items() if re.search(r"[*+?}]\+|\(\?>", own)] == []
    )


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("jumar", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)
