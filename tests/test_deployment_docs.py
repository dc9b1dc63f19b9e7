"""The figures in docs/deployment.md are the product's."""

import math
import re
from pathlib import Path

import pytest
import yaml

from jumar.config.environment import call_deadline, step_deadline
from jumar.config.server import ServerOptions
from tests.support.cli import verdict
from tests.support.parity import rounds_bfloat16

PAGE = (Path(__file__).parents[1] / "docs/deployment.md").read_text()
COMMAND = re.search(r"^jumar check (benchmarks/.*)", PAGE, re.MULTILINE)[1].split()
PRECISIONS = {"16 bits": [], "W8A8": ["--quantization", "ascend"]}
GIB = 2**30


def table(heading):
    """An empty cell repeats the one above."""
    section = PAGE.partition(f"### {heading}\n")[2].partition("\n#")[0]
    rows = []
    for line in re.findall(r"^\|(.*)\|$", section, re.MULTILINE)[2:]:
        rows.append([cell.strip(" `") or rows[-1][column] for column, cell in enumerate(line.split("|"))])
    assert rows
    return rows


@pytest.mark.heavy
@pytest.mark.parametrize("row", table("Accelerators"), ids=lambda row: " ".join([row[0], *row[2:4]]))
def test_accelerators(capsys, forked_ranks, row):
    _, device, layout, precision, weights, tokens = row
    flags = *COMMAND, *device.split(), *layout.split(), *PRECISIONS[precision]
    found = verdict(capsys, *flags)
    assert f"{found['weight_bytes'] / GIB:.2f}" == weights
    if tokens == "does not fit":
        assert tokens in found["problems"][0]
        assert not verdict(capsys, *flags, "--gpu-memory-utilization", 0.95)["problems"]
    else:
        assert (f"{found['kv_cache_tokens']:,}", found["max_model_len"]) == (tokens, 40960)


@pytest.mark.heavy
@pytest.mark.parametrize("row", table("CPUs"), ids=lambda row: row[0])
def test_cpus(capsys, monkeypatch, row):
    precision, weights, step, cache, host = row

    def planned(gib):
        monkeypatch.setattr("jumar.backends.cpu.backend.host_memory", lambda: (gib * GIB, gib * GIB))
        return verdict(capsys, *COMMAND, *PRECISIONS[precision])

    found, wider_routers = planned(int(host)), rounds_bfloat16() * 48 * 128 * 2048 * 2
    assert f"{(found['weight_bytes'] - wider_routers) / GIB:.2f}" == weights
    assert found["kv_cache_bytes"] == pytest.approx(int(cache) * GIB, rel=1e-3)
    assert found["kv_cache_bytes"] == found["kv_cache_tokens"] * 96 * 2**10
    assert f"{float(re.search(r'a step ([0-9.]+) MiB', planned(16)['problems'][0])[1]) / 2**10:.2f}" == step
    assert int(host) == math.ceil((float(weights) + float(step) + int(cache)) / 0.9)


def test_the_probes_outlast_the_servers_own_deadlines():
    pod = yaml.safe_load(re.search(r"```yaml\n(spec:.*?)```", PAGE, re.DOTALL)[1])["spec"]
    (container,) = pod["containers"]
    alive, pause = container["livenessProbe"], int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert min(alive["timeoutSeconds"], container["readinessProbe"]["timeoutSeconds"]) > call_deadline()
    assert alive["periodSeconds"] * (alive["failureThreshold"] - 1) > step_deadline()
    assert pod["terminationGracePeriodSeconds"] > pause + ServerOptions().shutdown_timeout
