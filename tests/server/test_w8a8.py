"""The two commands that kill vllm-ascend at start-up."""

import json
import shlex

import pytest

from tests.support.checkpoints import DATA
from tests.support.server import Server, eventually, is_gone

MODEL = DATA / "tiny-qwen3-moe-w8a8"
COMMANDS = [
    "--max_model_len 8192 --tensor_parallel_size 2 --trust_remote_code --dtype auto --quantization ascend",
    "--tensor_parallel_size 4 --dtype auto --trust_remote_code --quantization ascend --enable-expert-parallel "
    """--compilation_config '{"cudagraph_capture_sizes": [16, 32, 64, 128]}'""",
]


@pytest.mark.parametrize("flags", COMMANDS, ids=["tensor parallel", "expert parallel"])
def test_it_serves_from_verified_graphs_until_a_rank_dies(flags, record_property):
    cases = [json.loads(line) for line in (MODEL / "expected.jsonl").read_text().splitlines()]
    with Server(MODEL, *shlex.split(flags), env={"VLLM_USE_MODELSCOPE": "True"}) as server:
        errors = []
        for case in cases:
            reply = server.chat([{"role": "user", "content": case["user"]}], temperature=0, max_tokens=40)
            assert reply.choices[0].message.content == case["text"]
            first = server.complete(
                case["prompt_token_ids"], max_tokens=1, logprobs=20, return_tokens_as_token_ids=True
            )
            table = first.choices[0].logprobs.top_logprobs[0]
            errors += [abs(table[f"token_id:{t}"] - value) for t, value in case["first_token_top5"].items()]
        record_property("mean logprob error", sum(errors) / len(errors))
        assert sum(errors) / len(errors) < 0.05

        report = server.request("/v1/graphs").json()
        assert (report["mode"], report["verified"], report["steps"]["eager"]) == ("FULL", True, 0)
        assert report["hazards"] == report["fallbacks"] == []

        workers = server.engine.children()
        workers[-1].kill()
        eventually(lambda: all(map(is_gone, [server.engine, *workers])))
        assert server.request("/health").status == 200  # while it restarts
        assert server.log.count(" was killed by SIGKILL") == 1
