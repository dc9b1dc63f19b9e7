"""Keeps test files independent of each other, and of where an `LLM` keeps its parts."""

import re
from pathlib import Path

TESTS = Path(__file__).parent


def lines_matching(pattern, but=()):
    """Searches the text, so that scripts inside strings count too."""
    return [
        f"{path.relative_to(TESTS)}: {line.strip()}"
        for path in sorted(set(TESTS.rglob("*.py")) - {Path(__file__), *but})
        for line in path.read_text().splitlines()
        if re.search(pattern, line)
    ]


def test_shared_helpers_come_only_from_the_support_package():
    assert lines_matching(r"\b(from|import) tests\b(?!\.support\b)|\bfrom \.+[\w.]* import\b") == []


def test_only_one_helper_file_reaches_into_an_llm():
    assert lines_matching(r"\._engine\b", but=[TESTS / "support/engine.py"]) == []
