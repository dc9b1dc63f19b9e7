"""Agent frameworks at their defaults, against servers with no parser flags. They come from requirements-heavy.txt."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import agent_loops
from tests.support.agent import REPORT
from tests.support.server import Server

pytestmark = [pytest.mark.heavy, pytest.mark.parametrize("framework", agent_loops.FRAMEWORKS)]

NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}


@pytest.fixture(scope="module")
def granite():
    flags = (
        "--max-model-len",
        1024,
        "--override-generation-config",
        '{"temperature": 0, "max_new_tokens": 100}',
    )
    with Server("ibm-granite/granite-3.1-1b-a400m-instruct", *flags) as server:
        yield server


def loops(server, framework):
    """The outcome of the whole loop and of the streamed one. No key or proxy of the caller's reaches them."""
    key, logged = server.key or "unused", len(server.log)
    openai = {
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": key,
        "OPENAI_DEFAULT_MODEL": server.model,
    }
    anthropic = {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": key}
    paths = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    result = subprocess.run(
        [sys.executable, "-m", agent_loops.__name__, framework, server.model],
        env=paths | NO_TELEMETRY | openai | anthropic,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert "unknown field" not in server.log[logged:]
    whole, streamed = map(json.loads, result.stdout.splitlines())
    return whole, streamed


def test_with_a_scripted_model(agent, framework):
    assert loops(agent, framework) == ({"cities": ["Zürich"], "answer": REPORT},) * 2


def test_with_granite(granite, framework):
    whole, streamed = loops(granite, framework)
    assert whole["cities"] in (["Zürich"], ["Zurich"]) and "23" in whole["answer"], whole
    assert streamed == whole
