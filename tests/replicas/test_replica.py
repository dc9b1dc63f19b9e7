"""The front end's side of a replica, against a socket that plays the engine."""

import asyncio
import socket
from types import SimpleNamespace

from jumar.config.options import EngineOptions
from jumar.engine.channel import Abort, Alone, Ready, frame
from jumar.engine.replicas.blame import Loss
from jumar.engine.replicas.replica import Replica
from tests.engine.fake_worker import capacity


class Processes(list):
    options = EngineOptions("unused")


def test_an_engines_last_words_are_read_although_a_write_to_it_has_failed():
    async def lose():
        ours, engine = socket.socketpair()
        process = SimpleNamespace(channel=ours, fate=lambda: "died", stop=lambda _: None)
        lost = asyncio.get_running_loop().create_future()
        keeper = SimpleNamespace(joined=lambda _: None, lost=lambda _, loss: lost.set_result(loss))
        replica = Replica(0, Processes([process]), keeper)
        with engine:
            engine.sendall(frame(Ready(capacity(), {"steps": {}})))
            await replica.start()
            engine.sendall(frame(Alone(1)) + frame(Alone(2)))
        replica.send(Abort([3]))
        try:
            return await lost
        finally:
            replica.close()

    assert asyncio.run(lose()) == Loss("the engine's process died", alone=2)
