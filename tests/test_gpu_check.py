"""benchmarks/gpu_check.py, rehearsed."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.sim.harness import SITE
from tests.support.standin.settings import SITE as NPU_SITE

ROOT = Path(__file__).parents[1]
FIGURES = {
    f"{engine}: {workload}"
    for engine in ("graphs", "eager", "transformers", "4B AWQ", "30B W8A8", "Qwen3.5")
    for workload in ("one stream", "batch")
}


def gpu_check(folder, *arguments, python=sys.executable, **environment):
    results = folder / "results.json"
    environment = os.environ | {"JUMAR_CACHE_DIR": str(folder)} | environment
    command = [python, ROOT / "benchmarks/gpu_check.py", "--json", results, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=folder)
    assert results.exists(), done.stderr
    return done, {row["name"]: row for row in json.loads(results.read_text())}


def bare_python(folder, *packages):
    """One that has these packages of ours, what they depend on, and nothing else."""
    venv.create(folder, symlinks=True)
    site, wanted, seen = Path(sysconfig.get_path("purelib", vars={"base": folder})), list(packages), set()
    while wanted:
        package = metadata.distribution(wanted.pop())
        if package.name not in seen:
            seen.add(package.name)
            needs = map(Requirement, package.requires or ())
            wanted += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(package.locate_file(top))
    return folder / "bin/python"


@pytest.mark.heavy
def test_every_stage_passes_on_a_cpu(tmp_path):
    done, rows = gpu_check(tmp_path, "--rehearse")
    assert done.returncode == 0, done.stdout + done.stderr
    checks = "self-test: tiny model", "parity", "planted bincount", "failed capture", "two ranks"
    assert [rows[name]["verdict"] for name in checks] == ["ok"] * 5
    assert rows["Qwen3.5: parity"]["verdict"] == "ok"
    assert all(rows[name]["value"] > 0 for name in FIGURES)
    assert "target" not in done.stdout


@pytest.mark.heavy
def test_an_accelerators_path_needs_only_the_promised_packages_and_no_installation(tmp_path):
    python = bare_python(tmp_path / "bare", "torch", "transformers", "scikit-build-core")
    for absent in ("jumar", "pytest", "cloudpickle", "psutil", "fastapi"):
        assert subprocess.run([python, "-c", f"import {absent}"], capture_output=True).returncode
    arguments = "--rehearse", "--device", "sim", "--only", "operators", "answers", "graphs"
    done, rows = gpu_check(tmp_path, *arguments, python=python, PYTHONPATH=f"{ROOT}{os.pathsep}{SITE}")
    assert done.returncode == 0, done.stdout + done.stderr
    assert rows["failed capture"]["verdict"] == "ok" and rows["graphs: batch"]["value"] > 0


@pytest.mark.heavy
def test_collectives_are_captured_on_the_stand_in_for_an_npu(tmp_path):
    arguments = "--rehearse", "--device", "ascend", "--only", "collectives"
    done, rows = gpu_check(tmp_path, *arguments, PYTHONPATH=f"{ROOT}{os.pathsep}{NPU_SITE}", JUMAR_NPU="{}")
    assert done.returncode == 0, done.stdout + done.stderr
    assert rows["collectives under capture"]["verdict"] == "ok"


@pytest.mark.heavy
def test_an_absent_device_ends_it_at_once(tmp_path):
    done, rows = gpu_check(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and list(rows) == ["device"]
    assert "No back end for device 'cuda'" in done.stdout


def test_a_stage_for_which_no_time_is_left_fails(tmp_path):
    done, rows = gpu_check(tmp_path, "--rehearse", "--seconds", "0")
    assert done.returncode == 1 and rows["device"]["detail"] == "no time was left"


def test_figures_are_held_against_the_targets(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from gpu.report import Row, as_text

    figures = {"graphs: one stream": 700, "eager: one stream": 300, "graphs: start to first token": 14}
    lines = as_text(
        [Row(name, "", "", value) for name, value in figures.items()], judge_speed=True
    ).splitlines()
    assert [line.split()[0] for line in lines[3:]] == ["met", "missed", "met"]
