"""benchmarks/parallel.py, rehearsed on the tiny model. No figure is judged."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from jumar.host import usable_cores

SCRIPT = Path(__file__).parents[1] / "benchmarks/parallel.py"

pytestmark = pytest.mark.skipif(sys.platform != "linux" or usable_cores() < 2, reason="pins to two cores")


def rehearse(model, *flags):
    command = [sys.executable, SCRIPT, "--model", model, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_sides_take_turns_and_each_round_has_its_ratio(tiny_model):
    done = rehearse(tiny_model, "--layouts", "threads", "--repeats", "2", "--json")
    turns = [line.partition(",")[0] for line in done.stderr.splitlines() if line.endswith("tokens/s")]
    assert turns == ["one-core", "threads", "threads", "one-core"]
    one, two = json.loads(done.stdout)
    rounds = zip(two["tokens_per_second"], one["tokens_per_second"], strict=True)
    assert (one["ratios"], two["ratios"]) == ([1, 1], [ours / theirs for ours, theirs in rounds])


@pytest.mark.heavy
def test_every_layout_gets_its_row(tiny_model):
    rows = [line.split(" | ")[:2] for line in rehearse(tiny_model, "--repeats", "1").stdout.splitlines()[2:]]
    assert [f"{name[2:]} {requests}" for name, requests in rows] == [
        "one-core 16",
        "replicas 16",
        "replicas 32",
        "pipeline 16",
        "tensor 16",
        "threads 16",
    ]
