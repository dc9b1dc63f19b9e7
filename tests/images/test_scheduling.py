"""However the scheduler cuts, caches or interrupts a prompt with images, its answer keeps every bit."""

from dataclasses import replace

import pytest

from jumar import LLM
from tests.support.deepseek import rewrite
from tests.support.engine import engine_of, stats_of
from tests.support.images import ANSWERED, PROMPTS, noise, prompt, save_vl
from tests.support.recurrent import add_head


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("qwen2_5_vl", marks=pytest.mark.heavy),
        "qwen3_vl",
        pytest.param("qwen3_5", marks=pytest.mark.heavy),
    ],
)
def folder(request, tmp_path_factory):
    folder = save_vl(tmp_path_factory.mktemp(request.param), request.param)
    return rewrite(folder, add_head) if is_recurrent(folder) else folder


def is_recurrent(folder):
    return folder.name.startswith("qwen3_5")


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, max_model_len=512) as llm:
        yield llm


def answers(llm, prompts=PROMPTS, params=ANSWERED):
    outputs = llm.generate(prompts, params, use_tqdm=False)
    return [[(answer.token_ids, answer.logprobs) for answer in output.outputs] for output in outputs]


def alone(llm, prompts=PROMPTS, params=ANSWERED):
    return [llm.reset_prefix_cache() and answers(llm, [given], params)[0] for given in prompts]


def test_chunks_cross_an_image_that_runs_once(folder, llm, tower_runs):
    with LLM(folder, max_num_batched_tokens=7) as chunked:
        got = answers(chunked)
    assert len(tower_runs) == len(set(tower_runs)) == 4
    assert got == alone(llm)


def test_choices_share_one_run_of_the_tower(folder, llm, tower_runs):
    three = replace(ANSWERED, n=3)
    with LLM(folder, enable_prefix_caching=False, max_num_batched_tokens=20) as uncached:
        got = answers(uncached, PROMPTS[:1], three)
    assert len(tower_runs) == 1
    assert got == alone(llm, PROMPTS[:1], three)


def test_preemption(folder, llm):
    prompts, long = (
        [prompt("#?", noise(140, 140, seed)) for seed in range(4)],
        replace(ANSWERED, max_tokens=50),
    )
    with LLM(folder, num_gpu_blocks_override=10, block_size=16, enable_prefix_caching=False) as cramped:
        assert answers(cramped, prompts, long) == alone(llm, prompts, long)
        assert stats_of(cramped).preemptions


@pytest.mark.parametrize("method", ["ngram", "draft"])
def test_speculation(folder, llm, method):
    drafter = {"method": "mtp"} if is_recurrent(folder) else {"model": str(folder)}
    config = {"method": "ngram", "prompt_lookup_min": 1} if method == "ngram" else drafter
    long = replace(ANSWERED, max_tokens=40, top_k=2)
    with LLM(folder, speculative_config=config | {"num_speculative_tokens": 3}) as guessing:
        assert answers(guessing, params=long) == alone(llm, params=long)
        assert stats_of(guessing).drafts.tokens


def test_the_cache_tells_images_apart_and_may_end_inside_one(folder, llm, tower_runs):
    def cached(given):
        return llm.generate(given, ANSWERED, use_tqdm=False)[0].num_cached_tokens

    side = 2 * engine_of(llm).model.images.patch_size
    image, other = (noise(8 * side, 6 * side, seed) for seed in (0, 1))  # 48 tokens, at positions 29 to 76
    first, second = (prompt("twenty-eight letters go here#?", each) for each in (image, other))
    follow_up = prompt("twenty-eight letters go here#, and a longer question", image)
    expected = alone(llm, [first, second, follow_up])
    llm.reset_prefix_cache()
    text = 0 if is_recurrent(folder) else 16  # no snapshot is taken there until a second prompt branches off
    assert [cached(first), cached(second), cached(first), cached(follow_up)] == [0, text, 64, 64]
    assert answers(llm, [first, second, follow_up]) == expected

    cached(second)  # leaves the worker with the other image's embeddings
    tower_runs.clear()
    assert (cached(follow_up), tower_runs) == (96, [])


def test_salts_share_no_run_of_the_tower(llm, tower_runs):
    engine = engine_of(llm)
    encoded = engine.inputs.encode(prompt("#?", noise(56, 56, 7)))
    for salt in "ab":
        engine.run([engine.inputs.check(encoded.salted(salt), ANSWERED)])
    assert len(tower_runs) == 2


def test_the_same_bytes_in_another_shape_are_another_image(llm):
    flat = noise(1, 1).resize((224, 112))
    prompts = [prompt("# and then?", image) for image in (flat, flat.rotate(90, expand=True))]
    assert answers(llm, prompts) == alone(llm, prompts)
