"""Limits on cores and memory, read from made-up /proc and /sys trees."""

import os
from types import SimpleNamespace

import psutil
import pytest

from jumar import host
from jumar.errors import ConfigError

GIB = 1 << 30
V1 = "5:memory:/pod/box\n3:cpu,cpuacct:/pod/box\n2:cpuset:/other\n1:name=systemd:/init"
V2 = "0::/pod/box"


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """16 CPUs, and 64 GiB of which 48 are available."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB, available=48 * GIB))
    monkeypatch.delenv("JUMAR_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")


def tree(root, membership, files):
    write(root, {"proc/self/cgroup": membership})
    write(root / "sys/fs/cgroup", files)
    return root


def test_without_proc_or_sys_the_whole_machine_is_usable(tmp_path):
    assert host.usable_cores(tmp_path) == 16
    assert host.host_memory(tmp_path) == (64 * GIB, 48 * GIB)


@pytest.mark.parametrize(("cpus", "cores"), [(range(16), 8), ({0, 8}, 1), ({0, 1, 2}, 3), ({3, 11, 12}, 2)])
def test_hyperthreads_in_the_affinity_mask_count_once(tmp_path, monkeypatch, cpus, cores):
    siblings = {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
    write(tmp_path / "sys/devices/system/cpu", siblings)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(cpus))
    assert host.usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (V2, {"pod/box/cpu.max": "max 100000"}, 16),
        (V2, {"pod/box/cpu.max": "350000 100000"}, 3),
        (V2, {"pod/box/cpu.max": "10000 100000"}, 1),
        (V2, {"pod/box/cpu.max": "9900000 100000"}, 16),
        (V2, {"pod/box/cpu.max": "800000 100000", "pod/cpu.max": "100000 50000"}, 2),
        (V2, {"pod/other/cpu.max": "100000 100000"}, 16),
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        (V1, {"cpu/pod/box/cpu.cfs_quota_us": -1, "cpu/pod/box/cpu.cfs_period_us": 100000}, 16),
        (V1, {"cpu/pod/box/cpu.cfs_quota_us": 500000, "cpu/pod/box/cpu.cfs_period_us": 100000}, 5),
        # Docker names the host's path, but mounts the container's own group at the top.
        (f"{V1}\n{V2}", {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
    ],
)
def test_cpu_quotas(tmp_path, membership, files, cores):
    assert host.usable_cores(tree(tmp_path, membership, files)) == cores


def v2(group, limit, used, stat="anon 1"):
    return {f"{group}/memory.max": limit, f"{group}/memory.current": used, f"{group}/memory.stat": stat}


def v1(group, limit, used, stat="rss 1"):
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}
    return {f"memory/{group}/memory.{name}": content for name, content in files.items()}


@pytest.mark.parametrize(
    ("membership", "files", "total", "free"),
    [
        (V2, v2("pod/box", "max", GIB), 64, 48),
        (V2, v2("pod/box", 8 * GIB, 3 * GIB), 8, 5),
        (
            V2,
            v2("pod/box", 8 * GIB, 7 * GIB, f"active_file {GIB}\ninactive_file {2 * GIB}\nshmem {GIB}"),
            8,
            4,
        ),
        (V2, v2("pod/box", 8 * GIB, 9 * GIB), 8, 0),
        (V2, v2("pod/box", 8 * GIB, GIB) | v2("pod", 32 * GIB, 30 * GIB), 8, 2),
        (V2, v2("pod/box", 60 * GIB, GIB), 60, 48),
        (V2, {"pod/box/memory.max": 8 * GIB}, 8, 8),
        (V1, v1("pod/box", 2**63 - 4096, GIB), 64, 48),
        (V1, v1("pod/box", 8 * GIB, 6 * GIB, f"inactive_file 1\ntotal_inactive_file {GIB}"), 8, 3),
        (V1, v1(".", 4 * GIB, GIB), 4, 3),
    ],
)
def test_memory_limits(tmp_path, membership, files, total, free):
    assert host.host_memory(tree(tmp_path, membership, files)) == (total * GIB, free * GIB)


@pytest.mark.parametrize(
    ("environment", "ranks", "threads"),
    [
        ({}, 1, 8),
        ({}, 3, 2),
        ({}, 16, 1),
        ({"OMP_NUM_THREADS": "3"}, 1, 3),
        ({"OMP_NUM_THREADS": "64"}, 1, 8),
        ({"OMP_NUM_THREADS": "0"}, 1, 1),
        ({"OMP_NUM_THREADS": "many"}, 1, 8),
        ({"JUMAR_NUM_THREADS": "12", "OMP_NUM_THREADS": "1"}, 2, 12),
        ({"JUMAR_NUM_THREADS": ""}, 1, 8),
    ],
    ids=str,
)
def test_threads_per_rank(monkeypatch, environment, ranks, threads):
    monkeypatch.setattr(host, "usable_cores", lambda: 8)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert host.threads_per_rank(ranks) == threads


@pytest.mark.parametrize("value", ["0", "-1", "2.5", "all", "1025"])
def test_a_bad_thread_count(monkeypatch, value):
    monkeypatch.setenv("JUMAR_NUM_THREADS", value)
    with pytest.raises(ConfigError, match=f"JUMAR_NUM_THREADS must be .* not '{value}'"):
        host.threads_per_rank(1)
