"""What a real server cannot be made to do on demand."""

import math

from hypothesis import given
from hypothesis import strategies as st

from jumar import Logprob
from jumar.replicas.channel import Abort, FrameReader, frame
from jumar.server.bodies import encode
from jumar.server.openai.logprobs import LogprobWriter, prompt_logprobs
from tests.support.server import strict_json


@given(st.lists(st.lists(st.integers()), max_size=5), st.integers(1, 50))
def test_frames_survive_any_cut(lists, size):
    messages = [Abort(seq_ids) for seq_ids in lists]
    data, reader = b"".join(map(frame, messages)), FrameReader()
    assert [
        m for start in range(0, len(data), size) for m in reader.feed(data[start : start + size])
    ] == messages


def test_logprobs_that_are_not_finite_stay_json():
    table = {1: Logprob(-math.inf, 2), 2: Logprob(math.nan, 1)}
    writer = LogprobWriter(None, 2, as_token_ids=True)
    forms = [
        writer.for_chat([1], [table]),
        writer.for_completion([1], [table], [0]),
        prompt_logprobs([1], [table], 2),
    ]
    chat, completion, prompt = strict_json(encode(forms))
    assert (
        chat["content"][0]["logprob"] == completion["token_logprobs"][0] == prompt[0]["2"]["logprob"] == -9999
    )


def test_a_lone_surrogate_stays_json():
    assert strict_json(encode({"text": "é\udcff"})) == {"text": "é\udcff"}
