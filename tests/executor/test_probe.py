"""The probe comes before the weights, and its answer is remembered."""

import os

import pytest

from jumar import GraphError
from jumar.executor import probe as probing
from jumar.loading.hub import ModelSource
from tests.support.sim.backend import SimBackend
from tests.support.sim.harness import run_engine


def test_a_driver_that_cannot_capture_is_found_out_before_the_weights_are_fetched(
    plug_in_sim, tiny_model, right_answers, monkeypatch, tmp_path
):
    journal = plug_in_sim(can_capture=False)
    monkeypatch.setenv("JUMAR_CACHE_DIR", str(tmp_path))
    at_fetch, weight_files = [], ModelSource.weight_files
    monkeypatch.setattr(
        ModelSource, "weight_files", lambda self: at_fetch.append(journal()) or weight_files(self)
    )

    report, answers, (warning,) = run_engine(tiny_model)
    assert (answers, report["mode"]) == (right_answers, "NONE")
    assert "sim (driver 1.0) cannot capture" in warning and "Install driver 2.0." in warning
    (worker, _), (prober, _), refusal = journal()
    assert refusal == (prober, "Unsupported") and len({worker, prober, os.getpid()}) == 3
    assert at_fetch == [journal()]

    journal = plug_in_sim(can_capture=False)
    with pytest.raises(GraphError, match=r"graph_fallback is 'error'.*does not support capture"):
        run_engine(tiny_model, graph_fallback="error")
    assert [event for _, event in journal()] == ["opened"]
    assert len(at_fetch) == 1


@pytest.fixture
def device_answers(monkeypatch, tmp_path):
    """Each trial of the device takes the first of these."""
    answers = []
    monkeypatch.setenv("JUMAR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(probing, "_ask_device", lambda *_: answers.pop(0))
    return answers


def test_an_answer_holds_until_the_driver_or_torch_changes(device_answers, monkeypatch):
    device_answers += [None, ["new driver", ""], ["new torch", ""]]
    assert probing.probe(SimBackend) is probing.probe(SimBackend) is None
    monkeypatch.setattr(SimBackend, "fingerprint", lambda: "sim (driver 3.0)")
    assert "new driver" in probing.probe(SimBackend).reason
    monkeypatch.setattr(probing.torch, "__version__", "2.99")
    assert "new torch" in probing.probe(SimBackend).reason


def test_only_a_failure_expires(device_answers, tmp_path):
    device_answers += [["busy", ""], None]
    assert probing.probe(SimBackend) and probing.probe(SimBackend)
    (record,) = tmp_path.glob("probes/*")
    assert str(record) in probing.probe(SimBackend).remedy
    for _ in range(2):
        os.utime(record, (0, 0))
        assert probing.probe(SimBackend) is None


@pytest.mark.parametrize("damage", [b"", b"[1", b"7", b'["one"]', b"\xff"])
def test_a_damaged_record_costs_a_new_trial(device_answers, tmp_path, damage):
    device_answers += [None, ["second", ""]]
    probing.probe(SimBackend)
    next(tmp_path.glob("probes/*")).write_bytes(damage)
    assert "second" in probing.probe(SimBackend).reason


def test_a_cache_that_cannot_be_written_is_no_obstacle(device_answers, tmp_path):
    (tmp_path / "probes").write_text("a file")
    device_answers.append(None)
    assert probing.probe(SimBackend) is None


@pytest.mark.heavy
@pytest.mark.parametrize(("fault", "reason"), [("crash", "killed by SIGKILL"), ("hang", "did not end")])
def test_a_trial_that_never_answers_counts_as_a_failure(plug_in_sim, monkeypatch, tmp_path, fault, reason):
    plug_in_sim(fault=fault)
    monkeypatch.setenv("JUMAR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(probing, "_DEADLINE", 15)
    assert reason in probing.probe(SimBackend).reason
