"""Pipelines on the simulated accelerator and on the stand-in for an NPU, with real worker processes."""

import os
from types import SimpleNamespace

import pytest
from torch.distributed import distributed_c10d

from jumar.backends.ascend.chips import P310
from jumar.ops.backend import find_backend
from jumar.ops.group import Rendezvous
from tests.support.ascend import assert_served_by, graphs
from tests.support.counting import WHOLE_ANSWERS, count, first_token_error
from tests.support.sim.harness import run_engine

pytestmark = pytest.mark.heavy

LATE = {"asynchronous": True, "queues_operators": True}
DUMP, TABLE = "TORCH_HCCL_DUMP_ON_TIMEOUT", "RANK_TABLE_FILE"


@pytest.mark.parametrize(
    ("device", "mode"),
    [(LATE, "FULL"), (LATE | {"attention": "decode", "host_lengths": "refreshed"}, "FULL_AND_PIECEWISE")],
)
def test_on_the_simulated_accelerator(plug_in_sim, tiny_model, right_answers, device, mode):
    plug_in_sim(devices=2, **device)
    report, answers, _ = run_engine(tiny_model, pipeline_parallel_size=2, **graphs(sizes=(2, 16)))
    assert answers == right_answers
    assert (report["mode"], report["verified"], report["steps"]["eager"]) == (mode, True, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel_size": 2, "enable_expert_parallel": True},
        {"num_gpu_blocks_override": None, "max_model_len": 256},
    ],
    ids=["two ranks a stage", "a measured cache"],
)
def test_on_the_stand_in_for_an_npu(npu_host, options):
    npu = {"chip": "a2", "memory": 600 << 20, "devices": 4}
    outcome = count(
        npu_host, npu, pipeline_parallel_size=2, **WHOLE_ANSWERS | graphs(sizes=(4, 64)) | options
    )
    assert_served_by(outcome.report, "FULL_AND_PIECEWISE")
    assert first_token_error(outcome.outputs) < 1 / 16


def meet_as_a_middle_stage():
    """Returns what the library found as each group was made, and the collectives that were run."""
    found, collectives = [], []

    class Recorder:
        def __init__(self, size, rank, *_, **__):
            found.append({name: os.environ.get(name) for name in (DUMP, TABLE)})
            self.rank, self.size = (lambda: rank), (lambda: size)

        def _get_backend(self, device):
            return self

        def send(self, *_):
            return SimpleNamespace(wait=bool)

        recv = send

        def allreduce(self, tensors):
            collectives.append(self.size())
            return self.send()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distributed_c10d, "_new_process_group_helper", lambda *a, **k: (Recorder(*a), None))
        patch.setattr(Rendezvous, "store", lambda self: None)
        backend, everyone = find_backend()(), Rendezvous(4, 12, "unused", 1)
        backend.link(everyone.among([0, 4], "in"))
        backend.link(everyone.among([4, 8], "out"))
        linked = backend.graph_support(True)
        backend.join(everyone.among(range(4, 8), "stage"))
        return found, collectives, linked, backend.graph_support(True)


@pytest.fixture(scope="module")
def met(npu_host):
    return npu_host.call(meet_as_a_middle_stage, npu={"chip": "310p"}, environment={TABLE: "job.json"})


def test_no_group_is_taken_from_the_jobs_rank_table(met):
    assert [group[TABLE] for group in met[0]] == [None] * 3


def test_no_group_polls_the_meeting_place_once_it_is_gone(met):
    assert [group[DUMP] for group in met[0]] == ["0"] * 3


def test_a_link_makes_no_communicator_for_collectives(met):
    assert met[1] == [4]


def test_links_take_their_own_streams_but_put_no_collectives_in_graphs(met):
    linked, joined = met[2:]
    assert linked.max_default_sizes is None and P310.most_runs(1) > linked.max_runs > 2 * P310.most_runs(4)
    assert joined.max_default_sizes == 2 and joined.max_runs < P310.most_runs(4)
