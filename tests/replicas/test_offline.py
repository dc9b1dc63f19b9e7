"""`LLM(data_parallel_size=2)` answers as one engine does, whatever happens to its replicas."""

import asyncio
import subprocess
import sys
import textwrap
from dataclasses import replace

import psutil
import pytest
import torch

from jumar import LLM, ConfigError, EngineError, SamplingParams
from tests.support import fragile, images
from tests.support.engine import pool_of, stats_of
from tests.support.pooling import PROMPTS, pooled
from tests.support.replicas import bar_that, slowed
from tests.support.server import HELLO, PATIENCE, eventually, is_gone

pytestmark = pytest.mark.heavy

TWO = {"data_parallel_size": 2}
SCORED = SamplingParams(seed=0, max_tokens=300, ignore_eos=True, logprobs=1, prompt_logprobs=1)


def start(model, **options):
    """An LLM on two replicas, and their processes."""
    before = psutil.Process().children()
    llm = LLM(model, **TWO, **options)
    return llm, [child for child in psutil.Process().children() if child not in before]


def whole(outputs):
    return [(output.prompt_logprobs, output.outputs) for output in outputs]


def interrupt():
    raise KeyboardInterrupt


def test_from_start_to_being_dropped(tiny_model):
    with LLM(tiny_model) as one:
        expected = whole(one.generate(PROMPTS, SCORED, use_tqdm=False))
        reply = whole(one.chat(HELLO, SCORED, use_tqdm=False))

    async def as_in_a_notebook():
        llm, engines = start(tiny_model, hf_overrides=lambda config: config)
        assert whole(llm.chat(HELLO, SCORED, use_tqdm=False)) == reply
        return llm, engines

    others = set(psutil.Process().children())
    llm, engines = asyncio.run(as_in_a_notebook())

    def cached():
        return llm.generate(PROMPTS[0], use_tqdm=False)[0].num_cached_tokens

    assert [cached(), cached(), llm.reset_prefix_cache() and cached()] == [0, 144, 0]
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPTS, replace(SCORED, max_tokens=1800), use_tqdm=bar_that(interrupt, 20))
    with slowed(*engines):
        assert whole(llm.generate(PROMPTS, SCORED, use_tqdm=bar_that(engines[0].kill, 20))) == expected
    assert pool_of(llm).resumed and stats_of(llm).running == 0

    assert len(llm.graph_report()["replicas"]) == 2
    engines += eventually(lambda: set(psutil.Process().children()) - others - set(engines))  # the restart
    llm = None
    assert all(map(is_gone, engines))


def test_images_move_with_their_request(tmp_path):
    folder = images.save_vl(tmp_path, "qwen2_5_vl")
    prompts, params = images.PROMPTS * 2, replace(images.ANSWERED, max_tokens=300)
    llm, engines = start(folder)
    with llm:
        expected = whole(llm.generate(prompts, params, use_tqdm=False))
        llm.reset_prefix_cache()
        with slowed(*engines):
            assert whole(llm.generate(prompts, params, use_tqdm=bar_that(engines[0].kill, 30))) == expected
        assert pool_of(llm).resumed


def test_pooling_resumes_and_a_killer_is_an_error(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("FRAGILE_OBSTACLE", fragile.install(tmp_path)["FRAGILE_OBSTACLE"])
    monkeypatch.syspath_prepend(tmp_path)
    options = {"enforce_eager": True, "hf_overrides": {"architectures": ["Fragile"]}}
    llm, engines = start(tiny_model, task="reward", max_num_batched_tokens=16, **options)
    with llm:
        expected = pooled(llm, PROMPTS * 8)
        with slowed(*engines):
            outputs = llm.encode(PROMPTS * 8, use_tqdm=bar_that(engines[0].kill, 2))
        assert all(map(torch.equal, (output.outputs.data for output in outputs), expected))
        assert pool_of(llm).resumed
        with pytest.raises(EngineError, match="killed a replica twice"):
            pooled(llm, [[fragile.FATAL]])
    with LLM(tiny_model, **TWO, **options) as llm:
        killer, other = llm.generate([[fragile.FATAL], [1]], replace(SCORED, max_tokens=3), use_tqdm=False)
    assert (killer.outputs[0].finish_reason, other.outputs[0].finish_reason) == ("error", "length")


def test_a_restart_has_the_environment_of_the_first_start(tiny_model, monkeypatch):
    """A script may since have chosen other devices, for its next `LLM`."""
    llm, engines = start(tiny_model, enforce_eager=True)
    with llm:
        monkeypatch.setenv("JUMAR_NUM_THREADS", "none")
        engines[0].kill()
        replica = pool_of(llm).replicas[0]
        eventually(lambda: replica.restarts or "JUMAR_NUM_THREADS" in replica.trouble)
        assert replica.restarts


def test_a_failed_start_gives_its_reason_and_leaves_no_process(tiny_model):
    before = psutil.Process().children()
    with pytest.raises(ConfigError, match="max_model_len=9999"):
        LLM(tiny_model, max_model_len=9999, **TWO)
    assert set(psutil.Process().children()) <= set(before)


def test_a_script_needs_no_guard_no_close_and_no_server_package(tiny_model, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        textwrap.dedent(f"""
        import sys, psutil
        from jumar import LLM
        llm = LLM({str(tiny_model)!r}, data_parallel_size=2)
        llm.generate(["a", "b"])
        assert not {{"torch", "fastapi", "pydantic", "uvicorn", "prometheus_client"}} & sys.modules.keys()
        print(*(child.pid for child in psutil.Process().children()))
        """)
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    first, second = map(int, done.stdout.split())
    eventually(lambda: not psutil.pid_exists(first) and not psutil.pid_exists(second))
