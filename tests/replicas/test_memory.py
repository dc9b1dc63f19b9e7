"""Replicas on one host divide its memory, and `jumar check` says so."""

import pytest

from jumar import LLM, ConfigError
from jumar.config.options import EngineOptions
from jumar.executor.spec import make_spec
from jumar.executor.startup import load_chosen_config, model_source
from jumar.executor.startup_steps import StartupSteps
from tests.support.cli import SHAPE, check, verdict

GIB = 2**30


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)  # a replica takes the process for its own

    def has(total, free):
        monkeypatch.setattr(
            "jumar.backends.cpu.backend.host_memory", lambda: (int(total * GIB), int(free * GIB))
        )

    return has


def test_check_counts_every_replica_and_says_that_they_share_nothing(capsys, host, unpadded_model):
    host(total=8, free=6)
    alone, together = verdict(capsys, unpadded_model), verdict(capsys, unpadded_model, "-dp", 2)
    assert (alone["replicas"], together["replicas"]) == (1, 2)
    assert (alone["free_memory_bytes"], together["free_memory_bytes"]) == (6 * GIB, 3 * GIB)
    assert alone["kv_cache_bytes"] == 2 * together["kv_cache_bytes"]
    assert not alone["notes"] and "share no experts" in together["notes"][0]
    status, text = check(capsys, SHAPE, "-dp", 8, "--enforce-eager")
    assert status == 1 and "does not fit" in text and "8 replicas take 8 workers" in text


def test_a_restart_does_not_divide_what_the_others_have_left(host):
    options = EngineOptions(SHAPE, data_parallel_size=2, max_num_batched_tokens=256)
    startup = StartupSteps(make_spec(options, load_chosen_config(options, model_source(options))))
    host(total=4, free=4)
    first = startup.fit(startup.profile_memory())
    host(total=4, free=2.1)
    assert startup.fit(startup.profile_memory(restart=True)).capacity == first.capacity
    with pytest.raises(ConfigError, match="does not fit"):
        startup.fit(startup.profile_memory())


def test_more_replicas_than_the_host_has_memory_for_are_not_started(capsys, monkeypatch, tiny_model):
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    monkeypatch.setattr("jumar.executor.startup.host_memory", lambda: (8 * GIB, GIB))
    monkeypatch.delattr("jumar.replicas.process.Child")
    with pytest.raises(ConfigError, match=r"data_parallel_size=3 takes 9 processes.*1\.00 GiB"):
        LLM(tiny_model, data_parallel_size=3, tensor_parallel_size=2)
    status, text = check(capsys, tiny_model, "-dp", 9, "--enforce-eager")
    assert status == 1 and "takes 9 processes" in text
