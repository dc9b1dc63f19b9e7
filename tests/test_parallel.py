"""Mixtures of experts, and models on several ranks: what they answer, and what each rank reads."""

import subprocess
import sys
from collections import Counter

import pytest
import torch

from jumar import LLM, ConfigError, ModelRegistry
from jumar.backends.cpu.tape import Tape
from jumar.config.options import EngineOptions
from jumar.executor.spec import make_spec
from jumar.loading.hub import ModelSource
from jumar.loading.model_config import load_model_config
from jumar.loading.model_loader import load_weights
from jumar.loading.weights import Checkpoint
from jumar.models.qwen3_moe import Qwen3MoeForCausalLM
from jumar.ops.group import Group
from jumar.ops.operators import Operators
from tests.support.batch_invariance import answers, answers_alone
from tests.support.checkpoints import DATA, save_tiny
from tests.support.parallel import GRANITE_TINY, QWEN, on
from tests.support.parity import (
    MEAN_ERROR,
    PROMPTS,
    SCORED,
    assert_parity,
    error_of_transformers,
    generate,
    in_fp32,
    load_oracle,
    rounds_bfloat16,
)

pytestmark = pytest.mark.usefixtures("forked_ranks")

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
FLOAT, W8A8 = DATA / "tiny-qwen3-moe", DATA / "tiny-qwen3-moe-w8a8"


DENSE = {"vocab_size": 277, "attention_bias": True, "mlp_bias": True}
CHECKPOINTS = {
    "qwen3-moe": ("qwen3_moe", QWEN | {"norm_topk_prob": True, "mlp_only_layers": [0, 2]}, [on(2, True)]),
    "qwen3-moe unnormalized": ("qwen3_moe", QWEN | {"decoder_sparse_step": 2, "head_dim": None}, [on(2)]),
    "qwen3-moe window": ("qwen3_moe", QWEN | {"use_sliding_window": True, "sliding_window": 21}, []),
    "granite": ("granitemoe", GRANITE_TINY | {"tie_word_embeddings": True}, [on(2), on(2, True)]),
    "granite biases": ("granitemoe", GRANITE_TINY | {"attention_bias": True}, []),
    "dense tied": ("llama", DENSE | {"tie_word_embeddings": True}, [on(2), on(4)]),
    "dense on three": ("qwen2", {"num_attention_heads": 6, "num_key_value_heads": 1}, [on(3)]),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_tiny_checkpoints(tmp_path, name):
    model_type, changes, layouts = CHECKPOINTS[name]
    oracle = load_oracle(save_tiny(tmp_path, model_type, **changes))
    for layout in [on(1), *layouts]:
        assert_parity(oracle, generate(tmp_path, **layout))


@pytest.mark.parametrize("layout", [on(1), on(1, True), on(2), on(2, True), on(4), on(4, True)], ids=str)
def test_the_trained_mixture(layout):
    with LLM(FLOAT, **in_fp32(), **layout) as llm:
        assert_parity(load_oracle(FLOAT), llm.generate(PROMPTS, SCORED, use_tqdm=False))
        report = llm.graph_report()
    assert (report["mode"], report["verified"], report["steps"]["eager"]) == ("FULL", True, 0)
    assert report["hazards"] == report["pieces"] == report["fallbacks"] == []


@pytest.mark.heavy
def test_granite(record_property):
    prompts = [
        "The three primary colours are",
        "def fibonacci(n):\n",
        "Le refuge se trouve à 3 167 mètres, au",
    ]
    outputs = generate(GRANITE, prompts), generate(GRANITE, prompts, **in_fp32(), **on(2, True))
    oracle = load_oracle(GRANITE)
    # A build that rounds its inputs to bfloat16 promises to beat transformers in that type.
    bound = error_of_transformers(GRANITE, oracle, outputs[0]) if rounds_bfloat16() else MEAN_ERROR
    error, error_in_fp32 = assert_parity(oracle, outputs[0], bound), assert_parity(oracle, outputs[1])
    record_property("mean logprob errors", (error, error_in_fp32))


@pytest.mark.parametrize(
    ("model", "layout"),
    [(FLOAT, on(1)), (W8A8, on(1)), (FLOAT, on(2, True)), (W8A8, on(2))],
    ids=["float", "w8a8", "float on 2", "w8a8 on 2"],
)
def test_answers_repeat_across_batches_chunks_and_graph_modes(model, layout):
    prompts, params = [*PROMPTS, PROMPTS[2][:99]], [SCORED] * 4
    with LLM(model, enforce_eager=True, enable_prefix_caching=False, **layout) as llm:
        expected = answers_alone(llm, prompts, params)
    for options in (
        {},
        {"max_num_batched_tokens": 13, "compilation_config": {"cudagraph_mode": "PIECEWISE"}},
        {"max_num_batched_tokens": 100, "compilation_config": {"cudagraph_capture_sizes": [2, 64]}},
    ):
        with LLM(model, **options, **layout) as llm:
            assert answers(llm, prompts, params) == expected, options
            assert llm.graph_report()["steps"]["replayed"]


def test_a_step_is_one_native_call_and_gloo_gives_the_same_bits(tmp_path, monkeypatch):
    """On four ranks, where the order of a sum matters."""
    journal = tmp_path / "journal"

    class Watched(Qwen3MoeForCausalLM):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            replay = Tape.replay

            def note_and_replay(tape):
                with journal.open("a") as file:
                    print(len(tape._entries), file=file)
                replay(tape)

            if self.context.ops.__class__ is not Operators:  # in a worker, that is
                Tape.replay = note_and_replay

    def run():
        journal.write_text("")
        with LLM(W8A8, hf_overrides={"architectures": ["Watched"]}, **on(4, True)) as llm:
            found = answers(llm, PROMPTS, SCORED)
            assert llm.graph_report()["mode"] == "FULL"
        return found, max(map(int, journal.read_text().split()))

    ModelRegistry.register_model("Watched", Watched)
    shared, calls = run()
    monkeypatch.setenv("JUMAR_CPU_SHARED_MEMORY", "0")
    over_gloo, calls_over_gloo = run()
    assert calls == 1 < calls_over_gloo
    assert over_gloo == shared


def test_a_batch_larger_than_the_shared_memory(tmp_path):
    """The logits of 300 rows take three rounds."""
    oracle = load_oracle(save_tiny(tmp_path, vocab_size=9001))
    assert_parity(oracle, generate(tmp_path, **on(2)))


@pytest.mark.parametrize("whole_experts", [False, True])
@pytest.mark.parametrize("model", [FLOAT, W8A8], ids=["float", "w8a8"])
def test_each_rank_reads_only_its_share(model, whole_experts):
    read, sizes = Counter(), {}

    class Counted(Checkpoint):
        def row_chunks(self, name, shape, *part):
            sizes[name] = shape[0] * shape[1]
            for chunk in super().row_chunks(name, shape, *part):
                read[name] += chunk.numel()
                yield chunk

    source = ModelSource(model)
    spec = make_spec(EngineOptions(model=str(model), **on(4, whole_experts)), load_model_config(source, None))
    for rank in range(4):
        built = spec.build(Operators(torch.device("cpu")), torch.float32, Group(rank, 4))
        load_weights(built, built.context, Counted(source.weight_files()))
    # Every rank has the router, and two ranks share each of the two KV heads.
    copies = {"gate": 4, "k_proj": 2, "v_proj": 2}
    assert len(sizes) == 2 + 2 * (4 + 1 + 3 * 8)
    assert read == {name: size * copies.get(name.split(".")[-2], 1) for name, size in sizes.items()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (on(3), "8 attention heads equally. Use one of: 1, 2, 4, 8."),
        (on(16), "8 attention heads equally. Use one of: 1, 2, 4, 8."),
        (on(4, True) | {"hf_overrides": {"num_experts": 6}}, "6 experts equally. Use one of: 1, 2."),
        (
            on(8) | {"hf_overrides": {"moe_intermediate_size": 12}},
            "of an expert equally. Use one of: 1, 2, 4.",
        ),
        (on(2) | {"distributed_executor_backend": "uni"}, "runs one rank"),
    ],
)
def test_a_size_that_does_not_fit_is_refused_before_any_worker_starts(monkeypatch, options, message):
    monkeypatch.delattr("jumar.executor.workers.Child")
    with pytest.raises(ConfigError, match=message):
        LLM(FLOAT, **options)


def test_a_script_needs_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from jumar import LLM, SamplingParams\n"
        "print('started')\n"
        f"llm = LLM({str(W8A8)!r}, tensor_parallel_size=2)\n"
        "question = [{'role': 'user', 'content': 'count from 37'}]\n"
        "print(llm.chat(question, SamplingParams(temperature=0, max_tokens=30))[0].outputs[0].text)\n"
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "started\n37 38 39 40 41 42\n"
