"""The CUDA back end's calls, held to the signatures of the installed torch and Triton. None reaches a GPU."""

import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from jumar import ConfigError
from jumar.backends import cuda
from jumar.backends.cuda import backend as module
from jumar.backends.cuda.backend import CudaBackend
from jumar.backends.cuda.graphs import LateCompilation, borrow
from jumar.config.graphs import GraphMode
from jumar.ops.backend import find_backend
from tests.support.sim.backend import SimBackend
from tests.support.sim.harness import run_engine

H100 = SimpleNamespace(name="NVIDIA H100", major=9, minor=0)


@pytest.fixture
def runtime(monkeypatch):
    """Refuses any name or argument that `torch.cuda` does not have."""
    names = """CUDAGraph Event Stream current_stream device_count empty_cache get_device_properties graph_pool_handle
        max_memory_reserved mem_get_info memory_reserved reset_peak_memory_stats set_device stream synchronize"""
    fake = SimpleNamespace(
        **{name: mock.create_autospec(getattr(torch.cuda, name)) for name in names.split()}
    )
    fake.current_stream.return_value = mock.create_autospec(torch.cuda.Stream, instance=True)
    fake.stream.return_value.__exit__.return_value = False
    fake.device_count.return_value = 2
    fake.get_device_properties.return_value = H100
    monkeypatch.setattr(CudaBackend, "load_runtime", lambda self: fake)
    return fake


@pytest.mark.heavy
def test_the_parent_neither_opens_the_gpu_nor_imports_triton():
    script = (
        "import sys, torch; from jumar.ops.backend import find_backend; find_backend();"
        "import jumar.backends.cuda.backend as cuda; cuda.CudaBackend.fingerprint();"
        "assert not torch.cuda.is_initialized() and 'triton' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("build", "visible", "chosen"), [("13.0", 1, "cuda"), ("13.0", 0, "cpu"), (None, 1, "cpu")]
)
def test_a_visible_nvidia_gpu_is_chosen_without_being_opened(monkeypatch, build, visible, chosen):
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    for opening in ("is_available", "_lazy_init"):
        monkeypatch.setattr(torch.cuda, opening, None)
    assert find_backend().device_type == chosen
    assert find_backend("cpu").device_type == "cpu"
    assert bool(cuda.plugin()) == (chosen == "cuda")


def test_the_fingerprint_names_the_gpu_and_the_driver(monkeypatch, tmp_path):
    monkeypatch.setattr(module, "_DRIVER", tmp_path)
    assert "driver unknown" in CudaBackend.fingerprint()
    (tmp_path / "version").write_text(
        "NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.86.15  Thu Jan 23\n"
    )
    (tmp_path / "gpus/0").mkdir(parents=True)
    (tmp_path / "gpus/0/information").write_text("Model: \t\t NVIDIA H100 PCIe\nIRQ: \t\t 16\n")
    assert CudaBackend.fingerprint().startswith("NVIDIA H100 PCIe (driver 570.86.15, CUDA")


def test_each_rank_takes_one_of_the_visible_gpus(runtime):
    assert CudaBackend(1, 2).device == torch.device("cuda", 1)
    runtime.set_device.assert_called_once_with(1)
    with pytest.raises(ConfigError, match=r"but 2 can be seen.*CUDA_VISIBLE_DEVICES"):
        CudaBackend(0, 4)


def test_a_triton_or_a_gpu_that_is_too_old_is_refused(runtime, monkeypatch):
    versions = mock.Mock(side_effect=[module.metadata.PackageNotFoundError, "3.1.0"])
    monkeypatch.setattr(module.metadata, "version", versions)
    for found in ("none", "3.1.0"):
        with pytest.raises(ConfigError, match=f"Triton 3.6 or later, and {found} is installed"):
            CudaBackend().operators(torch.bfloat16)
    runtime.get_device_properties.return_value = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    with pytest.raises(ConfigError, match=r"Tesla T4 has compute capability 7\.5"):
        CudaBackend().operators(torch.bfloat16)


def test_memory_is_read_in_torchs_order(runtime):
    runtime.mem_get_info.return_value = 30, 80
    runtime.memory_reserved.return_value, runtime.max_memory_reserved.return_value = 5, 12
    assert CudaBackend().memory()._asdict() == {"free": 30, "total": 80}
    assert CudaBackend().peak_memory(runtime.reset_peak_memory_stats.assert_called_once) == 7


def test_a_download_is_read_behind_its_event(runtime, monkeypatch):
    transfers, event = CudaBackend().transfers(), runtime.Event.return_value
    monkeypatch.setattr(transfers, "pinned", lambda shape, dtype: torch.empty(shape, dtype=dtype))
    target = torch.zeros(2, 2, dtype=torch.int32)
    transfers.upload_into(target[:, :1], np.array([[1, 2], [3, 4]], np.int32)[:, 1:])
    read = transfers.download(target)
    assert event.mock_calls == [mock.call.record()]
    assert read() == [[[2, 0], [4, 0]]] and event.synchronize.called


def test_all_graphs_share_a_pool_and_a_failed_capture_leaves_its_stream(runtime):
    pool, graph, on_stream = (
        CudaBackend().graph_pool(),
        runtime.CUDAGraph.return_value,
        runtime.stream.return_value,
    )
    pool.begin()
    pool.end().replay()
    graph.capture_end.side_effect = RuntimeError("invalidated")
    pool.begin()
    with pytest.raises(RuntimeError, match="invalidated"):
        pool.end()
    graph.capture_begin.side_effect = RuntimeError("refused")
    with pytest.raises(RuntimeError, match="refused"):
        pool.begin()
    expected = mock.call(pool=runtime.graph_pool_handle.return_value, capture_error_mode="thread_local")
    assert graph.capture_begin.mock_calls == [expected] * 3
    assert on_stream.__enter__.call_count == on_stream.__exit__.call_count == 3
    assert runtime.graph_pool_handle.call_count == graph.replay.call_count == 1


def test_triton_compiles_nothing_during_capture(runtime):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend

    @triton.jit
    def newcomer(x):
        pass

    target = GPUTarget("cuda", 90, 32)
    compiler = make_backend(target)
    newcomer.device_caches[0] = {}, {}, target, compiler, None
    pool = CudaBackend().graph_pool()
    pool.begin()
    with pytest.raises(LateCompilation, match="newcomer would be compiled") as caught:
        newcomer._do_compile("key", {"x": "i32"}, 0, {}, compiler.parse_options({}), {}, False)
    pool.end()
    assert triton.knobs.runtime.jit_cache_hook is None
    assert CudaBackend().explain(caught.value).uncapturable


@pytest.mark.parametrize(
    ("error", "verdict"),
    [
        (
            RuntimeError("CUDA error: operation not permitted when stream is capturing\nCUDA kernel"),
            "uncapturable",
        ),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."), "exhausted"),
        (
            RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
            "exhausted",
        ),
        (RuntimeError("CUDA error: operation failed due to a previous error during capture"), None),
    ],
)
def test_capture_errors_are_told_apart(runtime, error, verdict):
    failure = CudaBackend().explain(error)
    assert (failure.uncapturable, failure.exhausted) == (verdict == "uncapturable", verdict == "exhausted")


def test_a_borrowed_tensor_shares_memory_without_owning_it():
    owner = torch.arange(12.0).view(3, 4)[1:, ::2]
    users = torch._C._storage_Use_Count(owner.untyped_storage()._cdata)
    borrowed = borrow(owner)
    assert torch._C._storage_Use_Count(owner.untyped_storage()._cdata) == users
    owner.add_(1)
    assert borrowed.tolist() == [[5, 7], [9, 11]]


def test_graphs_start_from_the_mode_that_the_back_end_declares(device_process, tiny_model, right_answers):
    def body():
        cuda = CudaBackend.__new__(CudaBackend)  # with no device to open
        with mock.patch.object(SimBackend, "graph_support", cuda.graph_support):
            return run_engine(tiny_model, compilation_config={"cudagraph_capture_sizes": [4, 16]})

    report, answers, warnings = device_process.call(body, device={"asynchronous": True})
    assert (answers, warnings) == (right_answers, [])
    assert (report["mode"], report["steps"]["eager"]) == (GraphMode.FULL_AND_PIECEWISE.value, 0)
