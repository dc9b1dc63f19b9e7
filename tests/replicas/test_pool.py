"""What the front end does about engines that die, freeze or will not start, at moments that a script chooses."""

import asyncio
import gc
import tracemalloc
from dataclasses import replace
from functools import partial, wraps

import numpy as np
import psutil
import pytest

from jumar import EngineError, ModelError, RequestError
from jumar.replicas.channel import Admitted, Alone, ControlResult, Failed, frame
from jumar.replicas.quarantine import FatalRequestError
from jumar.steps import PlacedImage
from tests.support.fake_worker import request
from tests.support.replicas import PATIENCE, READY, serving, submit, until

OBSTACLE = frame(Failed(ModelError("There is an obstacle.\nAnd a traceback.")))


def on_a_loop(test):
    return wraps(test)(lambda **fixtures: asyncio.run(asyncio.wait_for(test(**fixtures), 2 * PATIENCE)))


@pytest.fixture(autouse=True)
def _hurried(monkeypatch):
    monkeypatch.setattr("jumar.replicas.replica._TICK_SECONDS", 0.01)
    monkeypatch.setattr("jumar.replicas.replica._LONGEST_PAUSE_SECONDS", 0.01)


async def restart(client, engines, index=0):
    replica = client.pool.replicas[index]
    restarts = replica.restarts
    engines[index].die()
    await until(lambda: replica.restarts > restarts)


@on_a_loop
async def test_many_restarts_lose_no_token_and_no_count_and_leak_nothing():
    def held():
        gc.collect()
        return psutil.Process().num_fds(), len(asyncio.all_tasks())

    async with serving() as (client, engines):
        generation, before = submit(client), None
        for token in range(12):
            await until(lambda: engines[0].sequences)
            assert engines[0].sequences[0].generated == tuple(range(token))
            engines[0].draw(token)
            await client.pool.control(
                "graph_report"
            )  # which may share a question that was answered before the step
            assert (await client.pool.control("graph_report"))["steps"]["eager"] == token + 1
            if token in (1, 11):
                before, now = before or held(), held()
            await restart(client, engines)
        assert now == before
        assert (client.pool.resumed, client.pool.stats().preemptions, client.pool.stats().running) == (
            12,
            12,
            0,
        )
        await until(lambda: engines[0].sequences)
        engines[0].draw(12, "length")
        await generation.finished()
        assert list(generation.assemblers[0].output().outputs[0].token_ids) == [*range(13)]


@on_a_loop
async def test_a_killers_other_choices_go_to_no_further_replica():
    async with serving(2) as (client, engines):
        generation = submit(client, n=4)
        await until(lambda: engines[0].sequences)
        killer = engines[0].sequences[0].seq_id
        engines[0].tell(Admitted([killer], 1.0))
        await restart(client, engines, 0)
        await until(lambda: len(engines[1].sequences) == 4)
        engines[1].tell(Admitted([killer], 1.0), Alone(killer))
        await restart(client, engines, 1)
        with pytest.raises(FatalRequestError):
            await generation.finished()
        await client.pool.control("graph_report")
        assert (engines[0].sequences, engines[1].sequences, client.unfinished) == ([], [], 0)


@on_a_loop
async def test_an_engines_last_words_are_read_although_a_write_to_it_has_failed():
    async with serving() as (client, engines):
        generation = submit(client)
        await until(lambda: engines[0].sequences)
        killer = engines[0].sequences[0].seq_id
        engines[0].tell(Admitted([killer], 1.0))
        await restart(client, engines)
        engines[0].tell(Alone(killer))
        engines[0].die()
        await client.pool.control("reset_prefix_cache")
        await until(lambda: client.pool.replicas[0].restarts == 2)
        assert not client.unfinished
        with pytest.raises(FatalRequestError, match="the engine's process died"):
            await generation.finished()


@on_a_loop
async def test_a_client_that_left_during_a_restart_is_forgotten():
    async with serving() as (client, engines):
        early, engines.greeting = submit(client), OBSTACLE
        engines[0].die()
        await until(lambda: not client.pool.up)
        late, patient = submit(client), submit(client)
        client.abort(early)
        client.abort(late)
        await client.pool.check_health()
        engines.greeting = READY
        await until(lambda: engines[0].sequences)
        assert engines[0].sequences == patient.assemblers[0].request.sequences


@pytest.mark.parametrize(
    ("greeting", "cause"),
    [
        (OBSTACLE, r"There is an obstacle\.$"),
        (b"", r"not ready within 0\.05 s"),
        (READY.replace(b"Ready", b"Newer"), "AttributeError"),  # as after an upgrade under a running server
    ],
    ids=["fails", "hangs", "is another version"],
)
@on_a_loop
async def test_a_hopeless_restart_fails_requests_until_one_succeeds(monkeypatch, greeting, cause):
    monkeypatch.setenv("JUMAR_RESTART_TIMEOUT_SECONDS", "0.05")
    monkeypatch.setenv("JUMAR_LOAD_TIMEOUT_SECONDS", "0.05")
    async with serving() as (client, engines):
        generation, engines.greeting = submit(client), greeting
        engines[0].die()
        with pytest.raises(EngineError, match="JUMAR_RESTART_TIMEOUT_SECONDS"):
            await generation.finished()
        await until(lambda: engines.starts > 3)
        with pytest.raises(EngineError, match=cause):
            await client.pool.check_health()
        with pytest.raises(EngineError):
            submit(client)
        engines.greeting = READY
        await until(lambda: client.pool.up)
        generation = submit(client)
        await until(lambda: engines[0].sequences)
        engines[0].draw(0, "length")
        await generation.finished()

        engines.greeting = b""  # a delivered token has ended the outage, so the next gets its full time
        monkeypatch.setattr(client.pool, "_restart_deadline", PATIENCE)
        engines[0].die()
        await until(lambda: not client.pool.up)
        await client.pool.check_health()


@on_a_loop
async def test_an_idle_replica_that_freezes_is_avoided_and_all_frozen_is_ill_health(monkeypatch):
    async with serving(2) as (client, engines):
        first, second = client.pool.replicas
        engines[0].frozen = True
        await client.pool.check_health()
        await until(lambda: first.unresponsive and not second.unresponsive)
        generation = submit(client, n=2)
        await until(lambda: engines[1].sequences)
        assert (len(engines[0].sequences), len(engines[1].sequences)) == (0, 2)
        engines[1].draw(0, "length")
        await generation.finished()
        engines[1].frozen = True
        await until(lambda: second.unresponsive)
        monkeypatch.setattr(client.pool, "_call_deadline", 0.01)
        for ask in (client.pool.check_health, partial(client.pool.control, "graph_report")):
            with pytest.raises(EngineError, match="VLLM_RPC_TIMEOUT"):
                await ask()


@on_a_loop
async def test_a_silent_engine_is_replaced_and_that_is_no_crash(monkeypatch):
    monkeypatch.setenv("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "0.1")
    async with serving() as (client, engines):
        generation = submit(client)
        (request,) = generation.assemblers[0].request.sequences
        for starts in (1, 2, 3):
            await until(lambda starts=starts: engines.starts == starts and engines[0].sequences)
            engines[0].tell(Admitted([request.seq_id], 1.0), Alone(request.seq_id if starts > 1 else None))
        with pytest.raises(FatalRequestError, match=r"stalled a replica twice.*silent for 0\.1 s"):
            await generation.finished()


@on_a_loop
async def test_news_of_an_aborted_request_is_no_fault():
    async with serving() as (client, engines):
        left, stayed = submit(client), submit(client)
        await until(lambda: len(engines[0].sequences) == 2)
        client.abort(left)
        engines[0].draw(0, "length")
        await until(lambda: not client.unfinished or engines.starts > 1)
        assert engines.starts == 1
        await stayed.finished()


@on_a_loop
async def test_the_queue_advances_as_answers_end():
    async with serving(2) as (client, engines):
        for _ in range(30):
            submit(client)
        await until(lambda: len(engines[0].sequences) == 13)
        engines[0].draw(0, "length")
        await until(lambda: len(engines[0].sequences) == 17)


@on_a_loop
async def test_a_long_step_is_healthy_also_just_after_a_report_of_no_work(monkeypatch):
    async with serving() as (client, engines):
        monkeypatch.setattr(client.pool, "_call_deadline", 0.01)
        engines[0].frozen = True
        engines[0].draw(0, "length")  # crosses the request on its way
        submit(client)
        await until(lambda: client.pool.stats().preemptions)
        await client.pool.check_health()


@on_a_loop
async def test_a_question_ends_with_its_replica():
    async with serving() as (client, engines):
        engines[0].frozen = True
        question = client.pool.replicas[0].control("graph_report")
        engines[0].die()
        await until(question.done)
        assert question.result() is None


@on_a_loop
async def test_an_engine_that_stays_up_ends_its_outage_and_is_never_found_silent(monkeypatch):
    monkeypatch.setenv("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "0.1")  # counted in ticks, like the probation
    monkeypatch.setattr("jumar.replicas.replica._PROBATION_SECONDS", 0.3)
    async with serving() as (client, engines):
        await restart(client, engines)
        outage = client.pool._outage
        await restart(client, engines)
        assert client.pool._outage is outage
        submit(client)
        while not outage.cancelled():
            engines[0].tell(Admitted([], 1.0))
            await asyncio.sleep(0.005)
            assert engines.starts == 3


@on_a_loop
async def test_a_control_call_needs_every_replica_and_brings_back_a_refusal(monkeypatch):
    monkeypatch.setattr("jumar.replicas.replica._TICK_SECONDS", PATIENCE)  # no heartbeat among the calls

    async def call(*results):
        calling = asyncio.create_task(client.pool.control("anything", 1))
        await asyncio.sleep(0)
        for engine, result in zip(engines.values(), results, strict=True):
            engine.frozen = True
            engine.tell(result) if result else engine.die()
        return await calling

    async with serving(2) as (client, engines):
        assert await call(ControlResult(7), ControlResult(8)) == 7
        with pytest.raises(RequestError, match="not that"):
            await call(ControlResult(7), ControlResult(None, RequestError("not that")))
        with pytest.raises(EngineError, match="Not every replica"):
            await call(ControlResult(7), None)


@on_a_loop
async def test_image_patches_are_sent_without_a_copy_and_in_order():
    patches = np.random.default_rng(0).integers(0, 256, 2**23, np.uint8)
    pictured = replace(request(0, [1, 2, 3]), images=(PlacedImage(0, 1, 1, b"", patches),))
    async with serving() as (client, engines):
        tracemalloc.start()
        client.pool.add([pictured])
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < patches.nbytes / 8
        await client.pool.control("profile")
        assert np.array_equal(engines[0].sequences[0].images[0].patches, patches)
