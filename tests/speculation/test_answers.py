"""Speculation changes no bit of an answer, and a draft model's guesses are those it would make alone."""

from dataclasses import replace

import pytest
import torch

from jumar import LLM, SamplingParams, StructuredOutputsParams
from jumar.steps import Admission, Chunk, SamplingSpec, StepPlan
from jumar.worker.speculation.draft_model import DraftModelProposer, sample_drafts
from jumar.worker.speculation.ngram import NgramProposer
from tests.support.checkpoints import SMOLLM
from tests.support.engine import model_of, worker_of
from tests.support.speculation import (
    CRAMPED,
    EDITED,
    PLAIN,
    PROMPTS,
    answers,
    draft_model,
    ngram,
    stats,
    whimsical_drafts,
)


@pytest.fixture(autouse=True)
def _drafts():
    with whimsical_drafts():
        yield


@pytest.fixture(scope="module")
def expected(tiny_model):
    with LLM(tiny_model) as llm:
        plain, edited = answers(llm, PLAIN), answers(llm, EDITED)
    assert {type(choice.stop_reason) for _, choices in edited for choice in choices} >= {int, str}
    return plain, edited


@pytest.mark.parametrize("options", [{}, CRAMPED], ids=["roomy", "cramped"])
@pytest.mark.parametrize("proposer", ["ngram", "rounded twin", "stranger"])
def test_answers_are_those_of_plain_decoding(tiny_model, small_draft, expected, proposer, options):
    config = {
        "ngram": ngram(),
        "rounded twin": draft_model(tiny_model, quantization="int8"),
        "stranger": draft_model(small_draft, enforce_eager=True),
    }[proposer]
    with LLM(tiny_model, speculative_config=config, **options) as llm:
        assert (answers(llm, PLAIN), answers(llm, EDITED)) == expected
        seen, report = stats(llm), llm.graph_report()
    assert sum(seen.drafts.accepted) < seen.drafts.tokens
    assert sum(seen.drafts.accepted) or proposer == "stranger"
    assert seen.prefix_hits and bool(seen.preemptions) == bool(options) and not seen.used_blocks
    assert report["verified"] and not report["steps"]["eager"]
    if proposer != "ngram":
        eager, draft = proposer == "stranger", report["draft"]
        assert (draft["verified"], draft["steps"]["replayed" if eager else "eager"]) == (not eager, 0)


def test_constrained_answers_are_those_of_plain_decoding(tiny_model):
    schema = {"type": "array", "items": {"enum": ["rope", "rock", "ridge"]}, "minItems": 4}
    shapes = [
        {"json": schema},
        {"regex": "(ab|ac|[d-z]{3})+"},
        {"regex": "[^a-z]{20}"},
        {"choice": ["aaaaaaa", "aaab"]},
    ]
    params = [
        replace(
            own,
            max_tokens=30,
            ignore_eos=False,
            structured_outputs=shape and StructuredOutputsParams(**shape),
        )
        for own, shape in zip(PLAIN, [*shapes, None, *shapes[:2]], strict=True)
    ]
    with LLM(tiny_model) as llm:
        plain = answers(llm, params)
    assert plain[3][1][0].text in shapes[3]["choice"]
    for config in (ngram(), draft_model(tiny_model)):
        with LLM(tiny_model, speculative_config=config, **CRAMPED) as llm:
            assert answers(llm, params) == plain
            assert 10 < sum(stats(llm).drafts.accepted) < stats(llm).drafts.tokens


def test_a_twin_is_always_right_at_any_temperature(tiny_model):
    with LLM(tiny_model, speculative_config=draft_model(tiny_model), **CRAMPED) as llm:
        answers(llm, PLAIN)
        drafts = stats(llm).drafts
    assert sum(drafts.accepted) == drafts.tokens > 80


def test_rejected_and_skipped_drafts_leave_no_trace_in_the_draft_model(tiny_model, monkeypatch):
    """Nor do preemption, chunks and shared blocks. Biases, which it does not see, get its drafts rejected."""
    made, propose = [], DraftModelProposer.propose

    def watch(proposer, advances, hidden):
        drafts = propose(proposer, advances, hidden)
        for advance in advances:
            if (draft := drafts.get(advance.seq_id)) and advance.sampling.choice == 0:
                made.append((advance.tokens[: advance.confirmed + 1], advance.sampling, draft))
        return drafts

    monkeypatch.setattr(DraftModelProposer, "propose", watch)
    biased = [replace(params, logit_bias=dict.fromkeys(range(0, 256, 2), 1)) for params in PLAIN]
    with LLM(tiny_model, speculative_config=draft_model(tiny_model), **CRAMPED) as llm:
        continued = [
            prompt + choices[0].token_ids
            for prompt, (_, choices) in zip(PROMPTS, answers(llm, biased), strict=True)
        ]
        llm.generate(continued[::-1], replace(biased[1], max_tokens=9), use_tqdm=False)
        seen = stats(llm)
    assert seen.preemptions and seen.prefix_hits and 30 < sum(seen.drafts.accepted) < seen.drafts.tokens - 30

    keys = "temperature", "top_k", "top_p", "min_p", "seed"
    params = [
        SamplingParams(max_tokens=len(draft), ignore_eos=True, **{key: getattr(spec, key) for key in keys})
        for _, spec, draft in made
    ]
    with LLM(tiny_model, enable_prefix_caching=False) as llm:
        alone = llm.generate([tokens for tokens, _, _ in made], params, use_tqdm=False)
    assert [draft for _, _, draft in made] == [output.outputs[0].token_ids for output in alone]


def test_blocks_that_filled_while_nothing_was_drafted_serve_the_draft_model(tiny_model):
    config = draft_model(tiny_model, disable_by_batch_size=1)
    with LLM(tiny_model, speculative_config=config, block_size=4) as llm:
        first, _ = llm.generate([[7, 8, 9], [10, 11, 12]], PLAIN[-1], use_tqdm=False)
        assert not stats(llm).drafts.drafts
        llm.generate([first.prompt_token_ids + first.outputs[0].token_ids], PLAIN[1], use_tqdm=False)
        seen = stats(llm)
    assert seen.prefix_hits == 40 and sum(seen.drafts.accepted) == seen.drafts.tokens > 10


def test_a_draft_model_stops_at_its_own_context(tiny_model):
    with LLM(tiny_model, speculative_config=draft_model(tiny_model, max_model_len=20)) as llm:
        llm.generate([[7] * 21], PLAIN[-1], use_tqdm=False)
        assert stats(llm).drafts.drafts == 0
        llm.generate([[7] * 10], PLAIN[-1], use_tqdm=False)
        assert 0 < sum(stats(llm).drafts.accepted) == stats(llm).drafts.tokens <= 10


def test_a_full_batch_has_room_for_drafts_unless_they_are_disabled(tiny_model):
    config, params = ngram(disable_by_batch_size=2), EDITED[4]
    for sequences in (2, 3):
        with LLM(tiny_model, speculative_config=config, max_num_seqs=sequences) as llm:
            llm.generate([[65, 66, 67, i] for i in range(sequences)], params, use_tqdm=False)
            assert (stats(llm).drafts.drafts > 6) if sequences == 2 else not stats(llm).drafts.drafts


def test_a_proposer_may_take_the_hidden_states_that_drew_each_token(tiny_model, monkeypatch):
    """Which is what a multi-token-prediction head does."""
    seen, propose = [], NgramProposer.propose

    def watch(proposer, advances, hidden):
        for advance in advances:
            rows = hidden[advance.first_row :][: advance.confirmed - advance.start]
            following = advance.tokens[advance.start + 1 : advance.confirmed + 1]
            if advance.start > 50:
                seen.append((rows, following))
        return propose(proposer, advances, hidden)

    monkeypatch.setattr(NgramProposer, "takes_hidden_states", True)
    monkeypatch.setattr(NgramProposer, "propose", watch)
    with LLM(tiny_model, speculative_config=ngram()) as llm, torch.no_grad():
        llm.generate(
            PROMPTS[:4], SamplingParams(temperature=0, max_tokens=60, ignore_eos=True), use_tqdm=False
        )
        model = model_of(llm)
        assert [model.logits(rows).argmax(-1).tolist() for rows, _ in seen] == [tokens for _, tokens in seen]
    assert max(len(tokens) for _, tokens in seen) > 1


def test_a_proposer_is_not_shown_blocks_that_a_later_plan_has_handed_on(tiny_model, monkeypatch):
    shown = []
    monkeypatch.setattr(NgramProposer, "propose", lambda _, advances, hidden: shown.append(advances) or {})
    with LLM(tiny_model, speculative_config=ngram(), enforce_eager=True) as llm:
        worker = worker_of(llm)
        for seq_id in (0, 1):
            new = Admission(seq_id, [5] * 16, 16, SamplingSpec())
            worker.launch(StepPlan([Chunk(seq_id, 0, 16, [3], samples=1)], [new], released=[seq_id - 1]))
        worker.finish(), worker.finish()
    assert [[advance.seq_id for advance in advances] for advances in shown] == [[], [1]]


def test_an_interrupt_while_drafting_leaves_the_engine_usable(tiny_model, expected, monkeypatch):
    calls, draft = [], sample_drafts

    def interrupt_once(*arguments):
        calls.append(None)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return draft(*arguments)

    monkeypatch.setattr("jumar.worker.speculation.draft_model.sample_drafts", interrupt_once)
    with LLM(tiny_model, speculative_config=draft_model(tiny_model)) as llm:
        with pytest.raises(KeyboardInterrupt):
            answers(llm, PLAIN)
        assert answers(llm, PLAIN) == expected[0]
        assert sum(stats(llm).drafts.accepted) == stats(llm).drafts.tokens


@pytest.mark.parametrize("draft_ranks", [2, pytest.param(1, marks=pytest.mark.heavy)])
def test_two_ranks(tiny_model, expected, draft_ranks):
    config = draft_model(tiny_model, draft_tensor_parallel_size=draft_ranks)
    with LLM(tiny_model, tensor_parallel_size=2, speculative_config=config, **CRAMPED) as llm:
        tokens = [[choice.token_ids for choice in choices] for _, choices in answers(llm, PLAIN)]
        drafts = stats(llm).drafts
    assert tokens == [[choice.token_ids for choice in choices] for _, choices in expected[0]]
    assert sum(drafts.accepted) == drafts.tokens > 80


@pytest.mark.heavy
def test_smollm_with_itself_in_int8_as_the_draft(smollm):
    prompts = ["The capital of France is", "Write a poem about rope."]
    params = [SamplingParams(max_tokens=32, logprobs=2, **own) for own in ({"temperature": 0}, {"seed": 1})]
    plain = [output.outputs for output in smollm.generate(prompts, params, use_tqdm=False)]
    with LLM(SMOLLM, speculative_config=draft_model(SMOLLM, quantization="int8")) as llm:
        assert [output.outputs for output in llm.generate(prompts, params, use_tqdm=False)] == plain
        drafts = stats(llm).drafts
    assert drafts.accepted[0] > drafts.drafts / 2
