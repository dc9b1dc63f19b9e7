import os

import pytest


@pytest.fixture
def environment(monkeypatch):
    """Sets variables, where none of OpenTelemetry's is left from outside."""
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def set_all(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_all
