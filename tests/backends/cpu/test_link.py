import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jumar.backends.cpu.group import link_over_gloo
from jumar.ops.group import Rendezvous


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's scheduling policies")
def test_gloos_threads_never_preempt_and_the_workers_own_is_left_as_it_was(tmp_path):
    def meet(rank):
        return link_over_gloo(Rendezvous(rank, 2, str(tmp_path / "ranks"), 30)), os.sched_getscheduler(0)

    before = set(os.listdir("/proc/self/task"))
    with ThreadPoolExecutor(2) as pool:
        ends = list(pool.map(meet, range(2)))
        started = set(os.listdir("/proc/self/task")) - before
        gloos = [task for task in started if "gloo" in Path(f"/proc/self/task/{task}/comm").read_text()]
    assert {os.sched_getscheduler(int(task)) for task in gloos} == {os.SCHED_BATCH}
    assert [policy for _, policy in ends] == [os.SCHED_OTHER] * 2
