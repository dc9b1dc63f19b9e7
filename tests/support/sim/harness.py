"""Running an engine on the simulated accelerator, and comparing its answers with transformers'."""

import gc
import logging
import os
import traceback
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from jumar import LLM, JumarError, ModelRegistry, SamplingParams
from jumar.processes import Child, dumps
from tests.support.engine import model_of
from tests.support.sim.settings import VARIABLE, Settings

SITE = Path(__file__).parent / "site"
"""On `sys.path`, this folder installs the platform plugin."""

# With the default limits: a prompt in chunks, one that ends on a block's edge, one of a single token,
# and decode batches that shrink from five rows, padded, to one.
PROMPTS = [list(range(40, 61)), [7], [9, 200, 31], list(range(100, 116)), [5, 6]]
ANSWER_LENGTHS = [5, 3, 4, 2, 4]


class Outcome(NamedTuple):
    report: dict
    answers: list
    """For each prompt, its (token, logprob) pairs."""
    warnings: list


def answer(llm):
    params = [
        SamplingParams(temperature=0, max_tokens=n, logprobs=0, ignore_eos=True) for n in ANSWER_LENGTHS
    ]
    choices = [output.outputs[0] for output in llm.generate(PROMPTS, params, use_tqdm=False)]
    return [[(t, step[t].logprob) for t, step in zip(c.token_ids, c.logprobs, strict=True)] for c in choices]


def run_engine(folder, model=None, meddle=None, **options):
    """Start an engine, with the class `model` in place of Qwen3's, and answer the prompts.

    `meddle` is given the model of a worker in this process, between start-up and the first request.
    """
    if model:
        ModelRegistry.register_model(model.__name__, model)
        options["hf_overrides"] = {"architectures": [model.__name__]}
    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("jumar").addHandler(handler)
    try:
        with LLM(model=folder, skip_tokenizer_init=True, **options) as llm:
            if meddle:
                meddle(model_of(llm))
            answers = answer(llm)
            return Outcome(llm.graph_report(), answers, warnings)
    finally:
        logging.getLogger("jumar").removeHandler(handler)


def transformers_answers(folder):
    from transformers import AutoModelForCausalLM

    model, answers = AutoModelForCausalLM.from_pretrained(folder), []
    for prompt, length in zip(PROMPTS, ANSWER_LENGTHS, strict=True):
        tokens, pairs = list(prompt), []
        for _ in range(length):
            with torch.no_grad():
                logprob, token = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1).max(-1)
            tokens.append(int(token))
            pairs.append((int(token), pytest.approx(float(logprob), abs=1e-4)))
        answers.append(pairs)
    return answers


def _serve(connection):
    gc.freeze()  # each replaced worker brings a collection, which need not visit all of torch
    while True:
        function, args, kwargs, os.environ[VARIABLE] = connection.recv()
        try:
            reply = function(*args, **kwargs)
        except JumarError as error:
            reply = error
        except Exception:
            reply = AssertionError(traceback.format_exc())
        connection.send(reply)


class DeviceProcess:
    """A process that has the device, so that pytest's need not. Engines in it keep their workers inside."""

    def __init__(self):
        self._child = Child(_serve)

    def call(self, function, *args, device=None, **kwargs):
        """function(*args, **kwargs) over there, with the `Settings` that the dict `device` gives."""
        settings = Settings(isolated=False, **device or {})
        self._child.connection.send_bytes(dumps((function, args, kwargs, settings.encode())))
        reply = self._child.connection.recv()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self):
        self._child.stop()
