"""Real workers go on from delivered tokens, with suspects run alone, whatever else they are doing."""

import pytest

from jumar import LLM
from jumar.config.speculation import parse_speculative_config
from jumar.engine.core import EngineCore
from jumar.replicas.channel import Admitted
from jumar.replicas.isolation import IsolatingExecutor
from jumar.replicas.quarantine import Loss
from jumar.replicas.request_table import RequestTable
from tests.support.checkpoints import save_tiny
from tests.support.deepseek import V3, add_good_head, rewrite
from tests.support.engine import engine_of, executor_of
from tests.support.sim import overlap
from tests.support.speculation import EDITED, PLAIN, answers, draft_model, ngram, whimsical_drafts
from tests.support.structured import together


class Forgetful(EngineCore):
    """Every few steps it drops all sequences and its cache, and gets them back as a new replica would."""

    def __init__(self, llm, speculation=None, period=7):
        self.witness = IsolatingExecutor(executor_of(llm), self.hear)
        super().__init__(self.witness, speculation=parse_speculative_config(speculation))
        self.ledger = RequestTable(1, enable_prefix_caching=True)
        self.ledger.join(0, self.capacity)
        self.period, self.steps, self.trials = period, 0, 0
        engine_of(llm).core = self

    def hear(self, report):
        if isinstance(report, Admitted):
            for seq_id in report.seq_ids:
                self.ledger.admit(seq_id)
        else:
            self.trials += report.seq_id is not None

    def add(self, request):
        self.ledger.add([request])

    def abort(self, seq_ids):
        super().abort(seq_ids)
        for seq_id in seq_ids:
            self.ledger.remove(seq_id)

    def step(self, on_plan=None):
        if self.steps == self.period:
            super().abort(self.ledger.lose(0, Loss("it forgot"))[0])
            while self.has_work():
                super().step()
            self.reset_prefix_cache()
            self.ledger.join(0, self.capacity)
            self.steps = 0
        for command in self.ledger.place()[0].values():
            self.witness.note(command)
            for sequence in command.sequences:
                super().add(sequence)
        updates = super().step()
        self.steps += bool(updates)
        for update in updates:
            self.ledger.advance(update)
        return updates


def everything(llm):
    return answers(llm, PLAIN), answers(llm, EDITED), together(llm)


def assert_nothing_changes(model, speculation=None, **options):
    with whimsical_drafts(), LLM(model, speculative_config=speculation, **options) as llm:
        expected = everything(llm)
        core = Forgetful(llm, speculation)
        assert everything(llm) == expected
        assert core.trials > 20 and (not speculation or core.stats().drafts.tokens)


def test_penalties_stops_logprobs_grammars_and_reasoning(tiny_model):
    assert_nothing_changes(tiny_model, max_num_batched_tokens=33)


@pytest.mark.heavy
@pytest.mark.usefixtures("forked_ranks")
def test_drafts(tiny_model, tmp_path):
    assert_nothing_changes(tiny_model, ngram(), pipeline_parallel_size=2)
    assert_nothing_changes(tiny_model, draft_model(tiny_model))
    with_head = rewrite(save_tiny(tmp_path, "deepseek_v3", **V3), add_good_head)
    assert_nothing_changes(with_head, {"method": "mtp", "num_speculative_tokens": 3})


@pytest.mark.heavy
def test_overlapped_steps_on_an_accelerator(device_process, tiny_model):
    def body():
        with LLM(tiny_model, **overlap.SMALL) as llm:
            expected = overlap.answers(llm)
            core = Forgetful(llm, period=3)
            return expected, overlap.answers(llm), core.trials

    expected, (tokens, logprobs), trials = device_process.call(body, device=overlap.LATE)
    assert (tokens, pytest.approx(logprobs, abs=1e-4)) == expected and trials
