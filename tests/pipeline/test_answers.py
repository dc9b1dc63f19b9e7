"""On a CPU a pipeline gives the same bits as no pipeline."""

from dataclasses import replace

import pytest
import torch

from jumar import LLM, ModelError, SamplingParams
from jumar.engine.core import EngineCore
from tests.support import images
from tests.support.checkpoints import DATA, save_tiny
from tests.support.counting import CASES, W8A8, first_token_error
from tests.support.deepseek import V3, add_head, rewrite
from tests.support.engine import executor_of
from tests.support.parallel import GRANITE_TINY, QWEN, assert_all_replayed
from tests.support.pooling import PAD, pooled, save_as, save_sentence_model
from tests.support.server import Server
from tests.support.sim.harness import run_engine
from tests.support.sim.planted import count_experts, in_each_layer, with_function
from tests.support.speculation import CRAMPED, EDITED, PLAIN, PROMPTS, answers, ngram, stats, whimsical_drafts
from tests.support.structured import MIXED

pytestmark = pytest.mark.usefixtures("forked_ranks")

TWO = {"pipeline_parallel_size": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("four"), num_hidden_layers=4, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def expected(model):
    with LLM(model) as llm:
        return answers(llm, PLAIN), answers(llm, EDITED), answers(llm, [*MIXED, PLAIN[0]])


def test_three_stages_with_chunks_shared_prefixes_preemption_penalties_and_grammars(model, expected):
    with LLM(model, pipeline_parallel_size=3, **CRAMPED | {"num_gpu_blocks_override": 36}) as llm:
        assert (answers(llm, PLAIN), answers(llm, EDITED), answers(llm, [*MIXED, PLAIN[0]])) == expected
        assert stats(llm).preemptions and stats(llm).prefix_hits
        assert_all_replayed(llm.graph_report())


def test_ngram_drafts(model, expected):
    with whimsical_drafts(), LLM(model, speculative_config=ngram(), **TWO, **CRAMPED) as llm:
        assert (answers(llm, PLAIN), answers(llm, EDITED)) == expected[:2]
        assert 0 < sum(stats(llm).drafts.accepted) < stats(llm).drafts.tokens


def test_reports_and_interrupts_while_plans_are_in_flight(model, expected, monkeypatch):
    def report_then_step(core, *args, step=EngineCore.step):
        core.control("graph_report")
        return step(core, *args)

    def interrupt():
        raise KeyboardInterrupt

    with LLM(model, **TWO, **CRAMPED) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(executor_of(llm), "collect", interrupt)
            with pytest.raises(KeyboardInterrupt):
                answers(llm, EDITED)
        monkeypatch.setattr(EngineCore, "step", report_then_step)
        assert answers(llm, PLAIN) == expected[0]


@pytest.mark.heavy
@pytest.mark.parametrize("mode", ["NONE", "PIECEWISE", "FULL_DECODE_ONLY"])
def test_other_graph_modes(model, expected, mode):
    with LLM(model, compilation_config={"cudagraph_mode": mode}, **TWO, **CRAMPED) as llm:
        assert answers(llm, PLAIN) == expected[0]
        assert llm.graph_report()["mode"] == mode


def test_two_stages_of_two_ranks_with_whole_experts_in_w8a8():
    params = SamplingParams(temperature=0, max_tokens=40, logprobs=10)
    with LLM(W8A8, tensor_parallel_size=2, enable_expert_parallel=True, **TWO) as llm:
        outputs = llm.generate([case["prompt_token_ids"] for case in CASES], params, use_tqdm=False)
        assert_all_replayed(llm.graph_report())
    assert [output.outputs[0].text for output in outputs] == [case["text"] for case in CASES]
    assert first_token_error(outputs) < 0.05


def test_a_plugins_hazards_become_pieces_on_every_stage(tiny_model, right_answers):
    report, found, _ = run_engine(tiny_model, with_function(count_experts), max_num_batched_tokens=8, **TWO)
    assert found == right_answers
    assert (report["verified"], report["pieces"]) == (True, in_each_layer("mlp.planted"))


def same_as_unsplit(folder, run, **options):
    with LLM(folder, **options) as llm:
        expected = run(llm)
    with LLM(folder, max_num_batched_tokens=32, **options, **TWO) as llm:
        assert run(llm) == expected
        assert_all_replayed(llm.graph_report())


ARCHITECTURES = {
    "llama": lambda folder: save_tiny(folder, "llama", shard_size="30KB"),
    "qwen2": lambda folder: save_tiny(folder, "qwen2"),
    "qwen3_moe": lambda folder: save_tiny(folder, "qwen3_moe", **QWEN, mlp_only_layers=[0]),
    "granite": lambda folder: save_tiny(folder, "granitemoe", **GRANITE_TINY, tie_word_embeddings=True),
    "deepseek": lambda folder: rewrite(save_tiny(folder, "deepseek_v3", **V3), add_head),
    "w8a8": lambda folder: W8A8,
    "compressed-tensors": lambda folder: DATA / "llm-compressor" / "static",
}


@pytest.mark.heavy
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture(tmp_path, name, ranks):
    options = {"skip_tokenizer_init": True, "tensor_parallel_size": ranks}
    same_as_unsplit(ARCHITECTURES[name](tmp_path), lambda llm: answers(llm, PLAIN), **options)


@pytest.mark.heavy
@pytest.mark.parametrize("model_type", images.TOWERS)
def test_images(tmp_path, model_type):
    def run(llm):
        return [out.outputs for out in llm.generate(images.PROMPTS, images.SCORED, use_tqdm=False)]

    same_as_unsplit(images.save_vl(tmp_path, model_type, tied=model_type == "qwen2_vl"), run)


@pytest.mark.parametrize("kind", ["sentence", pytest.param("classifier", marks=pytest.mark.heavy)])
def test_pooling(tiny_model, tmp_path, kind):
    if kind == "sentence":
        save_sentence_model(save_as(tiny_model, tmp_path / "backbone", ""), tmp_path / kind)
    else:
        save_as(tiny_model, tmp_path / kind, "ForSequenceClassification", pad_token_id=PAD)
    same_as_unsplit(tmp_path / kind, lambda llm: [values.tolist() for values in pooled(llm)])


@pytest.mark.heavy
def test_long_plans_and_long_results_do_not_block_each_other(model, monkeypatch):
    """Each is several times what a socket holds."""
    monkeypatch.setenv("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "30")
    params = SamplingParams(max_tokens=1, prompt_logprobs=200, bad_words=[f"w{n}" for n in range(300)])
    params = [replace(params, logit_bias=dict.fromkeys(range(272), n)) for n in range(-100, 100)] * 2
    with LLM(model, max_logprobs=200, max_num_batched_tokens=2048, **TWO) as llm:
        outputs = llm.generate([PROMPTS[0][:4]] * len(params), params, use_tqdm=False)
    assert all(len(output.prompt_logprobs[1]) >= 200 for output in outputs)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "name", ["model.layers.0.stray", "model.layers.1.stray", "model.layers.10.stray", "stray"]
)
def test_an_unexpected_tensor_is_refused_wherever_it_lies(tmp_path, name):
    rewrite(save_tiny(tmp_path), lambda tensors: tensors.update({name: torch.zeros(1)}))
    with pytest.raises(ModelError, match=f"unexpected tensors: {name}"):
        LLM(tmp_path, **TWO)


@pytest.mark.heavy
def test_served():
    with Server(W8A8, "-pp", 2) as server:
        prompts = [case["prompt_token_ids"] for case in CASES]
        reply = server.complete(prompts, temperature=0, max_tokens=40)
        assert [choice.text for choice in reply.choices] == [case["text"] for case in CASES]
        assert_all_replayed(server.request("/v1/graphs").json())
