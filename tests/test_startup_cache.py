"""A second start gives the first one's bits without torch, and no change or damage gives a stale answer."""

import gc
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import textwrap
import threading
from dataclasses import fields, make_dataclass, replace

import psutil
import pytest
from jumar.sampling_params import StructuredOutputsParams

import jumar
from jumar import LLM, ConfigError, SamplingParams, origin
from jumar.backends.cpu import pages
from jumar.cli.main import main
from jumar.config.options import EngineOptions
from jumar.executor.startup import load_chosen_config, start_executor
from jumar.executor.startup_cache import cache, identity, replay, store
from jumar.executor.startup_cache.replay import CachedExecutor
from jumar.loading.hub import ModelSource
from jumar.models.registry import ModelRegistry
from tests.support import deepseek, gemma, images, recurrent
from tests.support.batch_invariance import PROMPTS, answers
from tests.support.checkpoints import DATA, save_tiny
from tests.support.engine import executor_of, stats_of
from tests.support.server import Server, eventually
from tests.support.speculation import FEW_TOKENS, ngram, whimsical_drafts

SCORED = SamplingParams(seed=0, max_tokens=8, ignore_eos=True, logprobs=1)
GRAMMAR = replace(SCORED, structured_outputs=StructuredOutputsParams(regex="[a-c]{5}"))


@pytest.fixture(autouse=True)
def starts(tmp_path, monkeypatch):
    monkeypatch.setenv("JUMAR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("JUMAR_CACHE_GIB")
    monkeypatch.setattr(ModelRegistry, "_models", {})  # other tests register classes of their own
    monkeypatch.setattr(ModelRegistry, "_plugins_run", set())
    return tmp_path / "cache" / "starts"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def is_cached(llm):
    return isinstance(executor_of(llm), CachedExecutor)


def start(folder, **options):
    """Whether the start came from the cache, and its answer."""
    with LLM(folder, **options) as llm:
        return is_cached(llm), answers(llm, PROMPTS[-3:], SCORED)


def entries(starts):
    return sorted(starts.glob("[!.]*"))


@pytest.mark.parametrize(
    ("save", "options"),
    [
        (save_tiny, {"max_num_batched_tokens": 100}),
        (save_tiny, {"quantization": "int8", "kv_cache_dtype": "int8"}),
        (recurrent.save, {"dtype": "bfloat16"}),
        (gemma.save, {"max_num_batched_tokens": 64}),
        (lambda folder: gemma.save(folder, "gpt-oss"), {}),
        (lambda folder: gemma.save(folder, "gemma 4 odd"), {}),
        (lambda folder: recurrent.save(folder, "lfm2"), {}),
        (lambda folder: deepseek.save(folder, "v3 yarn"), {}),
        (lambda folder: images.save_vl(folder, "qwen3_5"), {"language_model_only": True}),
    ],
    ids=["qwen3", "int8", "recurrent", "windows", "experts", "gemma 4", "convolution", "latent", "no tower"],
)
def test_a_second_start_gives_the_same_bits(tmp_path, save, options):
    folder, seen = save(tmp_path / "model"), []
    for _ in range(2):
        with LLM(folder, **options) as llm:
            capacity = executor_of(llm).capacity
            seen.append((answers(llm), answers(llm, PROMPTS[-2:], GRAMMAR), llm.graph_report(), capacity))
            assert is_cached(llm) == (len(seen) == 2)
    assert seen[0] == seen[1]


@pytest.mark.parametrize("name", ["gguf", "gptq-v2-desc-act", "modelopt-mixed", "modelslim-w4a8"])
def test_packed_weights(tmp_path, name):
    model = gemma.write_gguf(gemma.save(tmp_path), "Q8_0")[0] if name == "gguf" else DATA / "quantized" / name
    seen = []
    for _ in range(2):
        with LLM(model, skip_tokenizer_init=True) as llm:
            seen.append((is_cached(llm), answers(llm, [[1, 2, 3]], replace(SCORED, prompt_logprobs=1))))
    assert seen == [(False, seen[0][1]), (True, seen[0][1])]


def test_ngram_drafts(folder):
    params = replace(SCORED, max_tokens=40, presence_penalty=0.1, **FEW_TOKENS)
    with LLM(folder, speculative_config=ngram()) as llm:
        expected = answers(llm, PROMPTS, params)
    with whimsical_drafts(), LLM(folder, speculative_config=ngram()) as llm:
        assert is_cached(llm) and answers(llm, PROMPTS, params) == expected
        assert sum(stats_of(llm).drafts.accepted)


def test_a_program_saves_its_start_as_it_ends_and_the_next_imports_no_torch(folder):
    script = f"""
        import sys
        from jumar import LLM, SamplingParams
        from jumar.sampling_params import StructuredOutputsParams
        params = SamplingParams(seed=0, logprobs=2, prompt_logprobs=1, repetition_penalty=1.2)
        held = SamplingParams(seed=0, structured_outputs=StructuredOutputsParams(regex="[a-c]+"))
        outputs = LLM({str(folder)!r}).generate(["Hello", "there"], [params, held], use_tqdm=False)
        print("torch" in sys.modules, [(output.prompt_logprobs, output.outputs) for output in outputs])
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    first, second = (
        subprocess.run(command, capture_output=True, text=True, check=True).stdout for _ in range(2)
    )
    assert first.startswith("True") and second == first.replace("True", "False", 1)


def test_a_killed_engine_comes_back_without_torch(folder, starts):
    with Server(folder) as server:
        expected = server.complete(seed=0).choices[0].text
        eventually(lambda: entries(starts))
        server.engine.kill()
        assert server.complete(seed=0).choices[0].text == expected
        (engine,) = server.engines()
        assert "from the start-up cache" in server.log
        assert not any("libtorch" in part.path for part in engine.memory_maps())


@pytest.mark.parametrize("sizes", [[], [3, 0, 4], [8, 8], [1, 30, 1, 2, 4, 9]])
def test_weights_are_written_in_whole_huge_pages(monkeypatch, sizes):
    monkeypatch.setattr(store, "HUGE_PAGE", 8)
    pieces = [os.urandom(size) for size in sizes]
    writes = list(store._in_huge_pages(pieces))
    assert b"".join(writes) == b"".join(pieces) and not any(len(write) % 8 for write in writes[:-1])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can move pages")
def test_weights_on_small_pages_are_replaced_while_steps_go_on(tmp_path, starts, monkeypatch):
    def mapped_bytes():
        return sum(part.size for part in psutil.Process().memory_maps() if str(starts) in part.path)

    folder = save_tiny(tmp_path / "model", intermediate_size=16384)
    _, expected = start(folder)
    monkeypatch.setattr(replay, "misses_huge_pages", lambda _: True)
    monkeypatch.setattr(replay, "_STEPS_BEFORE_COPYING", 2)
    with LLM(folder, enable_prefix_caching=False) as llm:
        assert mapped_bytes() > 16 << 20 and answers(llm, PROMPTS[-3:], SCORED) == expected
        eventually(lambda: mapped_bytes() <= 4 << 20)  # its two ends
        assert answers(llm, PROMPTS[-3:], SCORED) == expected


def test_nothing_is_written_during_the_first_answer(folder, starts, monkeypatch):
    monkeypatch.setattr(cache, "_IDLE_SECONDS", 60)
    seen = []
    with LLM(folder) as llm:
        collect = executor_of(llm).collect
        executor_of(llm).collect = lambda: seen.append(starts.exists()) or collect()
        answers(llm, PROMPTS[:1], SCORED)
        (saver,) = [thread for thread in threading.enumerate() if isinstance(thread, cache._Saver)] or [None]
        assert saver is None or not saver.join(30)
        assert not any(seen[:-1]) and len(entries(starts)) == 1


def test_a_weight_file_of_the_same_size_and_time(folder, starts):
    _, before = start(folder)
    file = folder / "model.safetensors"
    status, data = file.stat(), bytearray(file.read_bytes())
    data[-256:] = bytes(reversed(range(64))) * 4
    with file.open("r+b") as same_inode:
        same_inode.write(data)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    _, expected = start(folder, enable_startup_cache=False)
    assert expected != before
    assert [start(folder), start(folder)] == [(False, expected), (True, expected)]
    assert len(entries(starts)) == 1


def test_an_edited_config(folder):
    _, before = start(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    was_cached, after = start(folder)
    assert not was_cached and after != before
    assert (
        start(folder, hf_overrides=lambda own: own.update({"rms_norm_eps": config["rms_norm_eps"]}) or own)[1]
        == before
    )


def test_the_same_relative_name_in_another_folder(folder, tmp_path, monkeypatch):
    other = save_tiny(tmp_path / "other" / "model", rms_norm_eps=0.5)
    shutil.copy(folder / "config.json", other)
    for parent in (folder.parent, other.parent):
        monkeypatch.chdir(parent)
        assert not start("model")[0]


SHAPING = {
    "dtype": "float16",
    "kv_cache_dtype": "bfloat16",
    "quantization": "int8",
    "max_model_len": 100,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 7,
    "block_size": 4,
    "num_gpu_blocks_override": 9,
    "kv_cache_memory_bytes": 100_000,
    "compilation_config": {"cudagraph_capture_sizes": [4]},
    "speculative_config": ngram(),
    "enforce_eager": True,
    "verify_graphs": False,
    "load_format": "dummy",
}
HARMLESS = {
    "seed": 5,
    "enable_prefix_caching": False,
    "long_prefill_token_threshold": 5,
    "scheduling_policy": "priority",
    "max_logprobs": 3,
    "gpu_memory_utilization": 0.89,
    "override_generation_config": {"max_new_tokens": 100},
}


def test_options(folder):
    _, expected = start(folder, max_model_len=200)
    for name, value in SHAPING.items():
        if name not in ("num_gpu_blocks_override", "kv_cache_memory_bytes"):
            assert not start(folder, **{"max_model_len": 200, name: value})[0], name
    assert start(folder, max_model_len=200, **HARMLESS) == (True, expected)


def test_each_option_is_in_the_key_or_cannot_reach_a_tape(folder):
    with LLM(folder) as llm:
        options, model = EngineOptions(str(folder)), llm.llm_engine.model
    kernels = cache.Kernels(cache.choose_build(), 1)
    keys = {identity.entry_key(options, model, kernels)}
    for name, value in SHAPING.items():
        keys.add(identity.entry_key(replace(options, **{name: value}), model, kernels))
    keys.add(identity.entry_key(options, model, cache.Kernels("portable", 1)))
    assert len(keys) == len(SHAPING) + 2 - (kernels.build == "portable")
    assert {field.name for field in fields(EngineOptions)} > identity._OPTIONS_ABOVE_THE_WORKERS


def test_edited_sources(folder, tmp_path, monkeypatch, caplog):
    source = tmp_path / "jumar" / "layers" / "norm.py"
    source.parent.mkdir(parents=True)
    source.write_text("eps = 1")
    monkeypatch.setattr(origin, "FOLDER", str(tmp_path / "jumar"))
    with caplog.at_level(logging.INFO, "jumar"):
        start(folder)
    assert "Jumar's files have changed since this program began" in caplog.text

    monkeypatch.setattr(origin, "IMPORTED_AT", 2.0**40)
    assert [start(folder)[0], start(folder)[0]] == [False, True]
    source.write_text("eps = 2")
    assert [start(folder)[0], start(folder)[0]] == [False, True]


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[int(at * (len(data) - 1))] ^= 1
    status = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


DAMAGES = {
    "first byte": lambda path: flip(path, 0),
    "middle byte": lambda path: flip(path, 0.5),
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "deleted": os.unlink,
}


@pytest.mark.parametrize("name", ["manifest", "weights"])
def test_a_damaged_entry_is_rebuilt(folder, starts, name):
    _, expected = start(folder)
    for damage in DAMAGES.values():
        (entry,) = entries(starts)
        assert sorted(file.name for file in entry.iterdir()) == ["manifest", "weights"]
        damage(entry / name)
        assert start(folder) == (False, expected)
    assert start(folder) == (True, expected)


def test_the_probe_finds_what_the_stamps_miss(folder, starts, monkeypatch, caplog):
    monkeypatch.setattr(store, "stamp", lambda status: [status.st_size])
    _, expected = start(folder)
    weights = entries(starts)[0] / "weights"
    weights.write_bytes(bytes(weights.stat().st_size))
    with caplog.at_level(logging.INFO, "jumar"):
        assert start(folder) == (False, expected)
    assert "does not reproduce its own logits" in caplog.text


def test_entries_are_private_and_a_shared_folder_is_not_trusted(folder, starts):
    _, expected = start(folder)
    assert not any(path.stat().st_mode & 0o077 for path in [starts, *entries(starts), *starts.glob("*/*")])
    starts.chmod(0o777)
    assert start(folder) == (False, expected)


@pytest.mark.parametrize("fault", ["full", "read-only", "not a folder", "busy"])
def test_a_disk_that_takes_no_entry(folder, starts, monkeypatch, fault):
    def refuse(*_, **__):
        raise OSError(28 if fault == "full" else 30, fault)

    _, expected = start(folder, enable_startup_cache=False)
    assert not starts.exists()
    if fault == "not a folder":
        starts.parent.write_text("")
    elif fault != "busy":
        monkeypatch.setattr(*((os, "fsync") if fault == "full" else (os, "mkdir")), refuse)
    with store.Store()._writing() if fault == "busy" else open(os.devnull):
        assert start(folder) == (False, expected)
    assert not list(starts.glob("*/*"))


def test_what_a_killed_writer_left_is_never_read_and_is_removed(folder, starts):
    script = """
        import os, signal
        from jumar.executor.startup_cache.store import Store
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        Store().write("key", {}, [bytes(1000)])
    """
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(script)]).returncode == -9
    assert list(starts.glob(".unfinished-*/weights")) and not entries(starts)
    start(folder)
    assert len(list(starts.glob("*/weights"))) == len(entries(starts)) == 1


def test_a_running_engine_outlives_its_entry(folder, starts):
    _, expected = start(folder)
    with LLM(folder) as llm:
        assert main(["cache", "clear"]) == 0
        assert is_cached(llm) and not entries(starts) and answers(llm, PROMPTS[-3:], SCORED) == expected


def test_the_least_recently_used_is_evicted_and_a_model_too_large_evicts_none(starts, monkeypatch, capsys):
    monkeypatch.setenv("JUMAR_CACHE_GIB", "0.001")
    cached = store.Store()
    for age, key in enumerate("abc"):
        cached.write(key, {"model": f"model {key}"}, [bytes(300_000)])
        os.utime(starts / key, (age, age))
    with cached.open("a"):
        cached.write("d", {"model": "model d"}, [bytes(300_000)])
    with pytest.raises(store.Unusable, match=r"JUMAR_CACHE_GIB allows 1\.0 MiB"):
        cached.write("e", {}, [bytes(2_000_000)])
    assert main(["cache"]) == 0
    *listed, total = capsys.readouterr().out.splitlines()
    assert (
        sorted(line[-1] for line in listed) == ["a", "c", "d"] and total == f"0.9 MiB of 1.0 MiB in {starts}"
    )

    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**9, 0, 10**8 - 800_000))
    with pytest.raises(store.Unusable, match="can spare"):
        cached.write("e", {}, [bytes(300_000)])
    monkeypatch.setenv("JUMAR_CACHE_GIB", "lots")
    with pytest.raises(ConfigError, match="JUMAR_CACHE_GIB must be a number"):
        store.Store()


def test_less_free_memory_shrinks_the_cache_and_much_more_rebuilds_it(folder, monkeypatch):
    def blocks_with(free):
        for module in (cache, sys.modules["jumar.backends.cpu.backend"]):
            monkeypatch.setattr(module, "host_memory", lambda: (64 << 30, free))
        with LLM(folder) as llm:
            return is_cached(llm), executor_of(llm).capacity.num_blocks

    import jumar.backends.cpu.backend  # noqa: F401

    first, less, slightly_more, more = map(blocks_with, (1 << 30, 1 << 29, 1100 << 20, 2 << 30))
    assert less[0] and less[1] < 0.6 * first[1] and slightly_more == (True, first[1])
    assert not more[0] and more[1] > 1.9 * first[1]

    monkeypatch.setattr(cache, "host_memory", lambda: (64 << 30, 8 << 30))
    options, source = EngineOptions(folder), ModelSource(folder)
    restarted = cache.StartupCache(options, load_chosen_config(options, source)).load(source, restart=True)
    assert restarted.capacity.num_blocks == more[1]


def test_of_two_that_start_together_one_saves(folder, starts, monkeypatch):
    monkeypatch.setattr(cache, "_IDLE_SECONDS", 60)
    with LLM(folder):
        LLM(folder).close()
        (weights,) = starts.glob("*/weights")
        written = store.stamp(weights.stat())
    assert store.stamp(weights.stat()) == written and start(folder)[0]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model_impl": "transformers"}, "it runs through transformers"),
        ({"task": "embed"}, "it pools"),
        ({"enable_lora": True}, "enable_lora is set"),
        ({"compilation_config": {"cudagraph_mode": "PIECEWISE"}}, "run torch's operators, or have no graph"),
    ],
)
def test_what_needs_torch_says_so(folder, starts, caplog, options, reason):
    with caplog.at_level(logging.INFO, "jumar"):
        LLM(folder, **options).close()
    assert reason in caplog.text and not entries(starts)


def test_a_vision_tower_says_so(tmp_path, starts, caplog):
    with caplog.at_level(logging.INFO, "jumar"):
        LLM(images.save_vl(tmp_path / "model", "qwen3_5")).close()
    assert "it takes images" in caplog.text and not entries(starts)


def test_a_class_registered_later_is_not_bypassed(folder):
    start(folder)
    ModelRegistry.register_model("Qwen3ForCausalLM", "jumar.models.llama:LlamaForCausalLM")
    with pytest.raises(jumar.ModelError, match="k_norm"):
        start(folder)


def test_a_context_that_takes_longropes_long_factors(tmp_path):
    folder = save_tiny(tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    pairs = config["head_dim"] // 2
    rope = {"rope_type": "longrope", "short_factor": [1.0] * pairs, "long_factor": [4.0] * pairs}
    config["rope_parameters"] |= rope | {"original_max_position_embeddings": 256}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1024}))
    _, expected = start(folder, max_model_len=512)
    assert start(folder, max_model_len=512) == (True, expected)


def test_a_program_that_began_before_an_upgrade_runs_no_tape_of_the_new_code(folder, monkeypatch):
    _, expected = start(folder)
    monkeypatch.setattr(origin, "IMPORTED_AT", 0.0)
    assert start(folder) == (False, expected)


def test_a_source_that_cannot_be_read_does_not_stop_a_start(folder, tmp_path, monkeypatch):
    (tmp_path / "jumar").mkdir()
    (tmp_path / "jumar" / ".#llm.py").symlink_to("an editor's lock")
    monkeypatch.setattr(origin, "FOLDER", str(tmp_path / "jumar"))
    assert start(folder) == start(folder, enable_startup_cache=False)


def test_a_user_without_a_home(folder, monkeypatch):
    _, expected = start(folder)
    for name in ("JUMAR_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert start(folder) == start(folder, enable_startup_cache=False) == (False, expected)
    assert main(["cache"]) != 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")
def test_closing_frees_the_memory_without_a_garbage_collection(folder, starts):
    start(folder)
    gc.disable()
    try:
        assert start(folder)[0]
        assert not any(str(starts) in part.path for part in psutil.Process().memory_maps())
    finally:
        gc.enable()


def test_an_entry_in_use_is_not_evicted_as_that_would_free_no_space(folder, starts):
    start(folder)
    cached = store.Store()
    (entry,) = cached.entries()
    cached.cap = entry.size + 100
    with LLM(folder), pytest.raises(store.Unusable, match="running engines"):
        cached.write("new", {"model": "new"}, [bytes(1000)])
    assert entries(starts) == [entry.folder]
    cached.write("new", {"model": "new"}, [bytes(1000)])
    assert entries(starts) == [starts / "new"]


def test_a_start_that_saves_nothing_also_removes_what_a_killed_writer_left(folder, starts):
    start(folder)
    left = starts / ".unfinished-1"
    with store.Store()._writing():
        left.mkdir()
        assert start(folder)[0] and left.exists()
    assert start(folder)[0] and not left.exists()


def test_an_engine_may_be_collected_on_the_thread_that_saves_it(folder, monkeypatch):
    def close_instead(*_):
        started.wait(30)
        executor.close()

    started = threading.Event()
    monkeypatch.setattr(store.Store, "write", close_instead)
    with LLM(folder) as llm:
        executor = executor_of(llm)
        started.set()
        executor._saver.join(30)
        assert executor.workers.worker is None


def test_a_start_that_cannot_reserve_the_saved_size_takes_the_ordinary_path(folder, monkeypatch):
    _, expected = start(folder)
    monkeypatch.setattr(replay, "reserve", lambda _: pages.reserve(1 << 60))
    assert start(folder) == (False, expected)


def test_the_key_is_the_same_in_every_process(tmp_path):
    folders = [images.save_vl(tmp_path / "model", "qwen3_5"), *(DATA / "quantized").glob("*/config.json")]
    script = """
        import sys
        from jumar.config.options import EngineOptions
        from jumar.executor.startup import load_chosen_config, model_source
        from jumar.executor.startup_cache.cache import Kernels, entry_key
        for folder in sys.argv[1:]:
            options = EngineOptions(folder.removesuffix("config.json"), language_model_only=True)
            print(entry_key(options, load_chosen_config(options, model_source(options)), Kernels("portable", 1)))
    """
    command = [sys.executable, "-c", textwrap.dedent(script), *folders]
    first, second = (subprocess.check_output(command).split() for _ in range(2))
    assert first == second and len(set(first)) == len(folders)


def test_the_key_tells_apart_what_repr_does_not():
    long_patterns = [re.compile("a" * 300 + end) for end in "bc"]
    same_fields = [make_dataclass(name, ["bits"])(4) for name in ("Integers", "Floats")]
    assert len(set(map(identity._digest, long_patterns + same_fields))) == 4


def test_no_entry_is_saved_under_a_key_that_no_later_start_would_have(folder, starts):
    options, source = EngineOptions(folder), ModelSource(folder)
    model = load_chosen_config(options, source)
    start_executor(options, replace(model, hf=model.hf | {"note": object()}), source).close()
    assert not entries(starts)
