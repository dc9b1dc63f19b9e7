import json
import socket

import pytest

from jumar.cli.bench_serve import Timing, format_table, summarize
from jumar.cli.main import main


def test_it_drives_a_server(guarded, capsys):
    flags = "--num-prompts 6 --max-concurrency 3 --random-output-len 9 --request-rate 500 --json"
    assert (
        main(["bench", "serve", "--base-url", f"{guarded.url}/v1/", "--api-key", guarded.key, *flags.split()])
        == 0
    )
    results = json.loads(capsys.readouterr().out)
    assert (results["model"], results["requests"], results["output_tokens"]) == (guarded.model, 6, 54)
    assert 0 < results["first_token_ms"]["median"] <= results["end_to_end_ms"]["p99"]


def test_the_figures():
    results = summarize("model", [Timing(10, [11, 11.5, 12], 3), Timing(11, [14], 1)])
    assert (results["seconds"], results["tokens_per_second"]) == (4, 1)
    assert results["first_token_ms"] == {"mean": 2000, "median": 2000, "p99": pytest.approx(2980)}
    assert results["between_tokens_ms"]["mean"] == 500
    assert len(format_table(results).splitlines()) == 5
    assert "between" not in format_table(summarize("model", [Timing(0, [1], 1)]))


def test_a_refusal_or_a_closed_port_is_one_line(guarded, capsys):
    assert main(["bench", "serve", "--port", str(guarded.port), "--api-key", "wrong"]) == 1
    assert "answered 401" in capsys.readouterr().err
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert main(["bench", "serve", "--port", str(closed.getsockname()[1])]) == 1
    assert "is the server running?" in capsys.readouterr().err
