"""Falling back from a build that is wrong. test_builds.py does the same with really faulty libraries."""

import subprocess
import sys
from functools import cache

import pytest

from jumar.backends.cpu import native, self_check
from jumar.backends.cpu.self_check import choose_build, first_failure
from jumar.errors import EngineError


@pytest.fixture
def offer(monkeypatch):
    """Offers builds by name. The one called `wrong` is the portable build, launched with a row too few."""
    path, encode = native.library_path, native.Kernels.encode

    def encode_wrongly(self, name, live, rows, arguments):
        return encode(self, name, live, rows - (self.build == "wrong"), arguments)

    monkeypatch.delenv("JUMAR_CPU_ISA", raising=False)
    monkeypatch.setattr(native.Kernels, "encode", encode_wrongly)
    monkeypatch.setattr(native, "library_path", lambda build: path("portable" if build == "wrong" else build))
    for module, cached in ((native, "_load"), (self_check, "_first_correct")):
        monkeypatch.setattr(module, cached, cache(getattr(module, cached).__wrapped__))
    return lambda *builds: monkeypatch.setattr(native, "runnable_builds", lambda: list(builds))


@pytest.mark.parametrize("build", native.runnable_builds())
def test_our_builds_pass(build):
    assert first_failure(native.Kernels(build, 1)) is None


def test_wrong_and_damaged_builds_give_way_with_one_warning(offer, caplog):
    offer("wrong", "damaged", "portable")
    assert choose_build() == choose_build() == "portable"
    (warning,) = caplog.messages
    assert "wrong kernels failed their self-check" in warning
    assert "damaged kernels do not run" in warning
    assert warning.endswith("Using the slower portable kernels.")


def test_a_wrong_build_never_serves(offer, monkeypatch):
    offer("wrong")
    with pytest.raises(EngineError, match="self-check"):
        choose_build()
    offer("wrong", "portable")
    monkeypatch.setenv("JUMAR_CPU_ISA", "wrong")
    with pytest.raises(EngineError, match=r"self-check.*JUMAR_CPU_ISA"):
        choose_build()


def test_a_build_that_was_not_compiled_is_not_offered(monkeypatch):
    path = native.library_path
    monkeypatch.setattr(
        native, "library_path", lambda build: path(build if build == "portable" else "absent")
    )
    assert native.runnable_builds() == ["portable"]


def test_choosing_needs_no_torch():
    script = (
        "import sys, jumar.backends.cpu.self_check as s; s.choose_build(); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
