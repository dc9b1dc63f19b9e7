"""How many cores and how much memory this process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from jumar.errors import ConfigError

_MOST_THREADS = 1024


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, in versions 1 and 2. A limit on any of them binds."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / folder


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores in the affinity mask, within any CPU quota. Two threads on one core only compete."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = root / "sys/devices/system/cpu"
    cores = len({_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})
    for group in _cgroups("cpu", root):
        limit = _read(group / "cpu.max").split()
        quota, period = limit or (_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us"))
        if quota.isdigit() and period.isdigit():
            cores = min(cores, max(1, math.floor(int(quota) / int(period))))
    return cores


def chosen_threads() -> int | None:
    if not (chosen := os.environ.get("JUMAR_NUM_THREADS")):
        return None
    if not chosen.isdecimal() or not 1 <= int(chosen) <= _MOST_THREADS:
        raise ConfigError(f"JUMAR_NUM_THREADS must be a number from 1 to {_MOST_THREADS}, not {chosen!r}.")
    return int(chosen)


def threads_per_rank(sharing: int) -> int:
    if chosen := chosen_threads():
        return chosen
    share = max(1, usable_cores() // sharing)
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(share, int(limit))) if limit.isdecimal() else share


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Total and free bytes."""
    import psutil  # here, as every start loads this plugin, also where only another device's packages are

    machine = psutil.virtual_memory()
    total, free = machine.total, machine.available
    for group in _cgroups("memory", root):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or "0"
        if limit.isdigit():
            stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            # The page cache counts as used, but gives way to us.
            files = sum(int(stat.get(f"total_{k}", stat.get(k, 0))) for k in ("active_file", "inactive_file"))
            total, free = min(total, int(limit)), min(free, int(limit) - int(used) + files)
    return total, max(free, 0)
