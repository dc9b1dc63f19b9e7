"""The engine's side of the channel, with the test as its front end."""

import socket
from contextlib import suppress

import pytest

from jumar import ConfigError, RequestError
from jumar.engine.core import EngineCore
from jumar.replicas.adapters import SentAdapters
from jumar.replicas.channel import READ_BYTES, Control, ControlResult, FrameReader, frame
from jumar.replicas.process import _EngineLoop, _FrontEndGone
from tests.support.fake_worker import FakeExecutor, capacity


def results_after(error):
    """Of a control call that raises `error` in the workers, and of the next call."""

    class Failing(FakeExecutor):
        def control(self, name, *args):
            if name == "fail":
                raise error
            return name, args

    executor = Failing(capacity())
    front, channel = socket.socketpair()
    with front, channel:
        front.sendall(frame(Control("fail")) + frame(Control("echo", (1, 2))))
        front.shutdown(socket.SHUT_WR)
        with suppress(_FrontEndGone):
            _EngineLoop(EngineCore(executor), executor, channel, SentAdapters(1)).run()
        return FrameReader().feed(front.recv(READ_BYTES))


@pytest.mark.parametrize("kind", [ConfigError, RequestError])
def test_a_refused_control_call_is_answered_and_the_engine_goes_on(kind):
    class Unpicklable(kind):
        pass

    refused, answered = results_after(Unpicklable("not that"))
    assert (type(refused.refusal), str(refused.refusal)) == (kind, "not that")
    assert answered == ControlResult(("echo", (1, 2)))


def test_any_other_error_in_a_control_call_ends_the_engine():
    with pytest.raises(MemoryError):
        results_after(MemoryError())
