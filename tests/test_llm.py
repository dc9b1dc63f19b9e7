import gc
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tqdm import tqdm
from transformers import AutoTokenizer

from jumar import LLM, ConfigError, EngineError, ModelError, RequestError, SamplingParams
from tests.support.checkpoints import DATA, SMOLLM
from tests.support.engine import engine_of

COUNTING = "1, 2, 3, 4,"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def greedy(max_tokens=8, **params):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **params)


def answer(llm, prompt, params):
    (output,) = llm.generate(prompt, params, use_tqdm=False)
    return output.outputs[0]


def bar_that_calls(action):
    """A progress bar is how a caller's code gets to run between two steps."""

    class Bar(tqdm):
        def update(self, n=1):
            action()

    return Bar


@pytest.fixture(scope="module")
def oracle():
    return AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="module")
def tiny(tiny_model):
    with LLM(tiny_model, max_model_len=64) as llm:
        yield llm


def test_outputs_follow_their_prompts(smollm, oracle):
    ids = oracle.encode(COUNTING)
    outputs = smollm.generate([COUNTING, {"prompt_token_ids": ids}], [greedy(6), greedy(3)], use_tqdm=False)
    assert [(output.prompt, output.prompt_token_ids) for output in outputs] == [(COUNTING, ids), (None, ids)]
    assert [output.outputs[0].text for output in outputs] == [" 5, 6,", " 5,"]
    assert outputs[0].request_id != outputs[1].request_id
    assert all(output.finished and output.outputs[0].finish_reason == "length" for output in outputs)


def test_chat_answers_and_stops_at_end_of_sequence(smollm, oracle):
    one, two = smollm.chat([QUESTION, QUESTION], greedy(40), use_tqdm=False)
    assert one.prompt == oracle.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    (reply,) = one.outputs
    assert "Paris" in reply.text and reply == two.outputs[0]
    assert (reply.finish_reason, reply.stop_reason, reply.token_ids[-1]) == (
        "stop",
        None,
        oracle.eos_token_id,
    )
    assert reply.text == oracle.decode(reply.token_ids, skip_special_tokens=True)


def test_stop_strings(smollm):
    reply = answer(smollm, COUNTING, greedy(30, stop=["9", ", 7"]))
    assert (reply.text, reply.finish_reason, reply.stop_reason) == (" 5, 6", "stop", ", 7")
    assert len(reply.token_ids) == 8


def test_logprobs_have_vllms_shapes(smollm, oracle):
    (output,) = smollm.generate(COUNTING, greedy(3, logprobs=2, prompt_logprobs=0), use_tqdm=False)
    assert output.prompt_logprobs[0] is None
    assert [list(entry) for entry in output.prompt_logprobs[1:]] == [[t] for t in output.prompt_token_ids[1:]]
    (reply,) = output.outputs
    assert [[logprob.rank for logprob in entry.values()] for entry in reply.logprobs] == [[1, 2]] * 3
    chosen = [entry[token] for token, entry in zip(reply.token_ids, reply.logprobs, strict=True)]
    assert [logprob.decoded_token for logprob in chosen] == [oracle.decode([t]) for t in reply.token_ids]
    assert reply.cumulative_logprob == pytest.approx(sum(logprob.logprob for logprob in chosen))


def test_a_prompt_can_be_scored_without_an_answer(tiny):
    (output,) = tiny.generate([5] * 64, greedy(0, prompt_logprobs=1), use_tqdm=False)
    assert len(output.prompt_logprobs) == 64
    assert (output.outputs[0].token_ids, output.outputs[0].finish_reason) == ([], "length")


@pytest.mark.parametrize(
    ("prompts", "count"),
    [("a", 1), ({"prompt": "a"}, 1), ([5, 6], 1), (np.array([[5], [6]]), 2), (iter("abc"), 3), ([], 0)],
)
def test_one_prompt_or_many(tiny, prompts, count):
    assert len(tiny.generate(prompts, greedy(1), use_tqdm=False)) == count


def test_n_gives_different_answers_that_a_seed_repeats(tiny):
    params = SamplingParams(n=3, seed=1, ignore_eos=True)
    first, second = tiny.generate(["a", "a"], params, use_tqdm=False)
    assert [choice.index for choice in first.outputs] == [0, 1, 2]
    assert len({tuple(choice.token_ids) for choice in first.outputs}) == 3
    assert first.outputs == second.outputs


def test_min_tokens_holds_off_a_stop_token(tiny):
    eager_to_stop = {"logit_bias": {70: 100}, "stop_token_ids": [70]}
    assert answer(tiny, "a", greedy(**eager_to_stop)).token_ids == [70]
    reply = answer(tiny, "a", greedy(min_tokens=4, **eager_to_stop))
    assert (len(reply.token_ids), reply.token_ids.index(70), reply.stop_reason) == (5, 4, 70)


def test_an_answer_ends_with_the_context(tiny):
    reply = answer(tiny, [5] * 60, greedy(None, ignore_eos=True))
    assert (len(reply.token_ids), reply.finish_reason) == (4, "length")


def test_cached_tokens_are_reported_until_the_cache_is_reset(tiny):
    def cached():
        return tiny.generate(list(range(10, 70)), greedy(1), use_tqdm=False)[0].num_cached_tokens

    assert cached() == 0 < cached()
    assert tiny.reset_prefix_cache() and cached() == 0


@pytest.mark.parametrize("bad", ["", [5] * 64, [10**6], [-1], None])
def test_a_bad_prompt_runs_nothing_and_harms_nothing(tiny, bad):
    expected, steps = answer(tiny, "a", greedy()), dict(tiny.graph_report()["steps"])
    with pytest.raises(RequestError, match=r"^request 1: "):
        tiny.generate(["a", bad], greedy(), use_tqdm=False)
    assert tiny.graph_report()["steps"] == steps
    assert answer(tiny, "a", greedy()) == expected


@pytest.mark.parametrize("params", [[greedy()], {"temperature": 0}, [greedy(), None]])
def test_bad_sampling_params(tiny, params):
    with pytest.raises(RequestError) as caught:
        tiny.generate(["a", "b"], params, use_tqdm=False)
    assert caught.value.field == "sampling_params"


def steps_taken_by(llm, call):
    before = sum(llm.graph_report()["steps"].values())
    call()
    return sum(llm.graph_report()["steps"].values()) - before


def test_ctrl_c_leaves_nothing_running(tiny):
    def interrupt():
        raise KeyboardInterrupt

    expected = answer(tiny, "a", greedy())
    with pytest.raises(KeyboardInterrupt):
        tiny.generate(["a", "b"], greedy(50, ignore_eos=True), use_tqdm=bar_that_calls(interrupt))
    assert steps_taken_by(tiny, lambda: answer(tiny, "c", greedy(1))) < 5
    assert answer(tiny, "a", greedy()) == expected


def test_a_stop_string_ends_the_work_too(tiny):
    (x,) = tiny.get_tokenizer().encode("x", add_special_tokens=False)
    assert steps_taken_by(tiny, lambda: answer(tiny, "a", greedy(50, logit_bias={x: 100}, stop="xx"))) < 6


def test_threads_share_an_llm(tiny):
    def ask(prompt):
        return answer(tiny, prompt, greedy(30, ignore_eos=True))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, "abcdefgh")) == list(map(ask, "abcdefgh"))


def test_the_progress_bar_counts_answers(tiny, capsys):
    tiny.generate(["a", "b"], SamplingParams(n=2, max_tokens=3, ignore_eos=True))
    captured = capsys.readouterr()
    assert "4/4" in captured.err and "12 tokens" in captured.err and not captured.out


def test_two_llms_with_one_seed_draw_alike(tiny_model):
    params = SamplingParams(ignore_eos=True)
    with LLM(tiny_model, seed=3) as one, LLM(tiny_model, seed=3) as two:
        draws = [answer(llm, "a", params) for llm in (one, two, one, two)]
    assert draws[0] == draws[1] != draws[2] == draws[3]


def test_generation_config_applies_only_without_params(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1, "max_new_tokens": 5}')
    with LLM(folder) as llm:
        assert llm.get_default_sampling_params() == SamplingParams(top_k=1, max_tokens=5)
        assert answer(llm, "a", None) == answer(llm, "a", greedy(5))
        assert len(answer(llm, "a", SamplingParams(ignore_eos=True)).token_ids) == 16


def test_a_folder_with_only_a_config(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    with pytest.raises(ModelError, match="skip_tokenizer_init"):
        LLM(tmp_path, load_format="dummy")
    with LLM(tmp_path, load_format="dummy", skip_tokenizer_init=True) as llm:
        reply = answer(llm, [5], greedy(ignore_eos=True))
        assert (reply.text, len(reply.token_ids)) == ("", 8)
        with pytest.raises(ConfigError, match="skip_tokenizer_init"):
            llm.get_tokenizer()
    with LLM(tmp_path, load_format="dummy", tokenizer=tiny_model) as llm:
        assert answer(llm, "a", greedy()).token_ids


def test_dropping_an_llm_frees_it_without_the_collector(tiny_model):
    llm = LLM(tiny_model)
    gc.disable()
    try:
        outputs = llm.generate("a", greedy())
        engine, finalizer = weakref.ref(engine_of(llm)), llm._finalize
        del llm
        assert outputs and engine() is None and not finalizer.alive
    finally:
        gc.enable()


def test_closing_ends_a_running_call_and_refuses_later_ones(tiny_model):
    llm = LLM(tiny_model)
    with pytest.raises(EngineError, match="closed"):
        llm.generate("a", greedy(ignore_eos=True), use_tqdm=bar_that_calls(llm.close))
    llm.close()
    with pytest.raises(EngineError, match="closed"):
        llm.reset_prefix_cache()


def test_neutral_vllm_keywords_and_result_fields():
    params = SamplingParams(max_tokens=1, spaces_between_special_tokens=False)
    with LLM(DATA / "tiny-qwen3-moe") as llm:
        (output,) = llm.generate("hi", params, use_tqdm=False, lora_request=None)
        assert (output.metrics, output.lora_request, output.outputs[0].lora_request) == (None, None, None)
        with pytest.raises(RequestError, match="lora_request"):
            llm.chat([{"role": "user", "content": "hi"}], lora_request=object())
