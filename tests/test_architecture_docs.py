"""docs/architecture.md walks through the code, so it must name the files that there are."""

import re
import sys
from pathlib import Path

import jumar
from jumar import LLM, SamplingParams

PACKAGE = Path(jumar.__file__).parent
PAGE = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text()


def test_a_plain_request_runs_code_in_just_the_files_that_are_listed(tiny_model):
    table = PAGE.partition("## One request")[2].partition("\n\nA feature's files")[0]
    listed = set(re.findall(r"`([\w/]+\.py)`", table))
    entered = set()
    with LLM(tiny_model) as llm:
        llm.generate("Hello", SamplingParams(max_tokens=2))
        sys.setprofile(lambda frame, *_: entered.add(frame.f_code.co_filename))
        try:
            llm.generate("Good morning to you all", SamplingParams(max_tokens=8))
        finally:
            sys.setprofile(None)
    assert {
        str(path.relative_to(PACKAGE)) for path in map(Path, entered) if PACKAGE in path.parents
    } == listed
    assert len(listed) <= 25


def test_every_file_that_is_named_exists():
    named = set(re.findall(r"`((?:\w+/)+\w+\.py)`", PAGE))
    assert named and [name for name in named if not (PACKAGE / name).exists()] == []
