"""The ways in which a test reaches the simulated accelerator."""

import functools

import pytest

from tests.support.sim import device
from tests.support.sim.harness import SITE, DeviceProcess, run_engine, transformers_answers
from tests.support.sim.settings import VARIABLE, Settings


def _require_device():
    if not device.AVAILABLE:
        pytest.skip("this torch cannot define a device type in Python, which the simulated accelerator needs")


@pytest.fixture(scope="session")
def right_answers(tiny_model):
    return transformers_answers(tiny_model)


@pytest.fixture(scope="session")
def device_process():
    _require_device()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SITE)
        process = DeviceProcess()
    yield process
    process.close()


@pytest.fixture
def on_sim(device_process, tiny_model):
    """`run_engine` on the device, without starting a process."""
    return functools.partial(device_process.call, run_engine, tiny_model)


@pytest.fixture(scope="session")
def probe_records(tmp_path_factory):
    return tmp_path_factory.mktemp("probes")


@pytest.fixture
def plug_in_sim(monkeypatch, tmp_path, probe_records):
    """Installs the plugin with the given `Settings`, for engines whose workers are real children.

    The call returns a function that reads the journal as (pid, event) pairs.
    """
    _require_device()
    monkeypatch.syspath_prepend(SITE)
    monkeypatch.setenv("JUMAR_CACHE_DIR", str(probe_records))
    journal = tmp_path / "journal"

    def plug_in(**settings):
        journal.write_text("")
        monkeypatch.setenv(VARIABLE, Settings(journal=str(journal), **settings).encode())
        return lambda: [(int(pid), event) for pid, event in map(str.split, journal.read_text().splitlines())]

    return plug_in
