"""What users do to a pipeline, which must answer as one stage does."""

import random
import signal

import pytest

from jumar import LLM, SamplingParams
from jumar.engine.core import EngineCore
from tests.support.checkpoints import save_tiny
from tests.support.engine import executor_of
from tests.support.parallel import assert_all_replayed
from tests.support.speculation import CRAMPED, EDITED, PLAIN, answers, ngram, stats, whimsical_drafts

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("forked_ranks")]

WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}


def everything(llm):
    only_scores = SamplingParams(max_tokens=0, prompt_logprobs=1)
    return answers(llm, PLAIN), answers(llm, EDITED), answers(llm, only_scores)


@pytest.mark.parametrize(
    ("split", "config", "options"),
    [
        ("1,2,1,1", WINDOWS, {}),
        ("1,1,3", {"tie_word_embeddings": True}, {"quantization": "int8"}),
        ("2,1,1,1", {}, {"speculative_config": ngram(), "max_num_seqs": 3}),
    ],
    ids=["windows", "tied int8", "drafts and fewer seats than stages"],
)
def test_uneven_splits(tmp_path, monkeypatch, split, config, options):
    model = save_tiny(tmp_path, num_hidden_layers=5, **config)
    with LLM(model, **options) as llm:
        expected = everything(llm)
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", split)
    stages = len(split.split(","))
    with whimsical_drafts(), LLM(model, pipeline_parallel_size=stages, **CRAMPED, **options) as llm:
        assert everything(llm) == expected
        assert stats(llm).preemptions
        assert_all_replayed(llm.graph_report())


def test_calls_that_end_early_leave_nothing_behind(tmp_path):
    """From inside a step the plans in flight are given up, and from outside they are run to their end."""
    model, rng = save_tiny(tmp_path, num_hidden_layers=3), random.Random(0)

    def ending_after(owner, name, calls):
        function, left = getattr(owner, name), iter(range(calls, -1, -1))

        def counted(*args):
            result = function(*args)
            if not next(left):
                signal.default_int_handler(signal.SIGINT, None)
            return result

        return owner, name, counted

    with LLM(model, pipeline_parallel_size=3, **CRAMPED) as llm:
        expected, executor = answers(llm, PLAIN), executor_of(llm)
        for _ in range(4):
            for place in (EngineCore, "step"), (executor, "submit"), (executor, "collect"):
                with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
                    patch.setattr(*ending_after(*place, rng.randrange(30)))
                    answers(llm, EDITED)
            assert answers(llm, PLAIN) == expected
            assert stats(llm).used_blocks == 0
