"""What a real server cannot be made to do on demand."""

import math

from hypothesis import given
from hypothesis import strategies as st

from jumar.replicas.channel import Abort, FrameReader, frame
from jumar.server.bodies import encode, encode_lazily
from jumar.server.openai.logprobs import LogprobWriter, prompt_logprobs
from jumar.steps import ScoreArray, TokenScores
from tests.support.server import strict_json


@given(st.lists(st.lists(st.integers()), max_size=5), st.integers(1, 50))
def test_frames_survive_any_cut(lists, size):
    messages = [Abort(seq_ids) for seq_ids in lists]
    data, reader = b"".join(map(frame, messages)), FrameReader()
    assert [
        m for start in range(0, len(data), size) for m in reader.feed(data[start : start + size])
    ] == messages


def test_logprobs_that_are_not_finite_stay_json():
    array = ScoreArray.of([TokenScores(1, -math.inf, 2, [2, 1], [math.nan, -math.inf])])
    writer = LogprobWriter(None, 2, as_token_ids=True)
    forms = [writer.for_chat(array), writer.for_completion([array], [0]), prompt_logprobs(None, array, 2)]
    chat, completion, prompt = strict_json(b"".join(encode_lazily(forms)))
    assert (
        chat["content"][0]["logprob"] == completion["token_logprobs"][0] == prompt[1]["2"]["logprob"] == -9999
    )


def test_a_lone_surrogate_stays_json():
    assert strict_json(encode({"text": "é\udcff"})) == {"text": "é\udcff"}
