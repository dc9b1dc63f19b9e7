"""An `LLM` in the children of a fork. Each case is a script, since pytest's own process has many threads."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.checkpoints import save_tiny
from tests.support.collector import AT_ONCE, ONLY_AT_THE_END, PROTOCOLS, Collector

PRELUDE = """
import json, multiprocessing, os, signal, sys, threading, time
import psutil
from jumar import LLM, EngineError, SamplingParams

def start(**options):
    return LLM(sys.argv[1], enforce_eager=True, **options)

def draw(prompt="Hello", **fields):
    params = SamplingParams(max_tokens=12, ignore_eos=True, **fields)
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0]

def choose(word):
    assert draw(structured_outputs={"choice": [word]}).text == word

def forked(action):
    '''The child ends as a script does, with every finalizer.'''
    sys.stdout.flush()
    if not (child := os.fork()):
        signal.alarm(100)
        action()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0

def refused(reason):
    for call in (draw, llm.reset_prefix_cache, llm.graph_report):
        try:
            call()
        except EngineError as error:
            assert reason in str(error), error
        else:
            raise AssertionError(call)
"""


def run(script, *args, env=None):
    command = [sys.executable, "-c", PRELUDE + script, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | (env or {}))
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done


SAMPLES = """
def show():
    print(json.dumps(draw().token_ids), flush=True)

llm = start(seed=json.loads(sys.argv[2]))
for _ in range(2):
    forked(show)
for _ in range(2):
    child = multiprocessing.get_context("fork").Process(target=show)
    child.start()
    child.join()
forked(lambda: (forked(show), show()))
show()
if sys.argv[2] != "null":
    llm = start(seed=json.loads(sys.argv[2]))
    show()
"""


def test_each_child_draws_its_own_samples(tiny_model):
    assert len(set(run(SAMPLES, tiny_model, "null").stdout.splitlines())) == 7


@pytest.mark.heavy
def test_with_a_seed_children_differ_and_the_script_repeats(tiny_model):
    first, second = (run(SAMPLES, tiny_model, 5).stdout.splitlines() for _ in range(2))
    assert first == second and len(set(first)) == 7
    assert first[-2] == first[-1]  # the parent draws what it would have without forking


USED = """
import torch

def work(word):
    choose(word)
    choose("before")
    draw("long " * 500)
    assert torch.ones(2**22).exp().sum() > 0

torch.set_num_threads(2)
llm = start()
work("before")
checkers = psutil.Process().children()
forked(lambda: work("child"))
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.apply_async(work, ["pooled"]).get(100)
work("after")
assert psutil.Process().children() == checkers
"""


def test_a_child_has_its_own_threads_and_grammar_checker(tmp_path):
    run(USED, save_tiny(tmp_path, max_position_embeddings=4096), env={"TOKENIZERS_PARALLELISM": "true"})


BUSY = """
from unittest.mock import MagicMock

def bar(**_):
    made = MagicMock()
    made.__enter__().update = lambda _: (inside.set(), over.wait())
    return made

llm, inside, over = start(), threading.Event(), threading.Event()
caller = threading.Thread(target=llm.generate, args=["Hello"], kwargs={"use_tqdm": bar})
caller.start()
inside.wait()
forked(lambda: refused("in the middle of a call"))
over.set()
caller.join()
draw()
"""


@pytest.mark.heavy
def test_a_fork_during_another_threads_call_is_refused(tiny_model):
    run(BUSY, tiny_model)


WORKERS = """
llm = start(**json.loads(sys.argv[2]))
expected, workers = draw(seed=0), psutil.Process().children(recursive=True)
forked(lambda: (refused("belong to the parent"), llm.close()))
forked(lambda: None)
assert draw(seed=0) == expected and psutil.Process().children(recursive=True) == workers

# A child that outlives its parent does not keep the parent's workers alive.
if os.fork():
    os._exit(0)
signal.alarm(100)

def lives(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

while any(map(lives, workers)):
    time.sleep(0.05)
print("gone")
"""


@pytest.mark.heavy
@pytest.mark.parametrize("option", ["tensor_parallel_size", "data_parallel_size"])
def test_workers_stay_the_parents(tiny_model, option):
    assert run(WORKERS, tiny_model, json.dumps({option: 2})).stdout == "gone\n"


TRACED = """
llm = start(otlp_traces_endpoint=sys.argv[2])
draw()
forked(draw)
child = multiprocessing.get_context("fork").Process(target=draw, daemon=True)
child.start()
child.join(100)
assert child.exitcode == 0
draw()
"""


@pytest.mark.heavy
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_traces(tiny_model, protocol):
    with Collector(protocol) as collector:
        timing = AT_ONCE if protocol == "grpc" else ONLY_AT_THE_END
        log = run(TRACED, tiny_model, collector.endpoint, env=collector.env | timing).stderr
        assert len({span.trace for span in collector.spans}) == len(collector.spans)
        assert (len(collector.spans), log.count("sends no spans")) == (
            (2, 2) if protocol == "grpc" else (4, 0)
        )
