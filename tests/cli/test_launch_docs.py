"""docs/launch-commands.md says what the table does."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from jumar.cli.flags import flag_for
from jumar.config.environment import WITHOUT_EFFECT
from jumar.config.options import EngineOptions
from jumar.config.server import ServerOptions
from jumar.config.vllm_flags import ALIASES, IGNORED, REFUSED, SHAPES

PAGE = (Path(__file__).parents[2] / "docs" / "launch-commands.md").read_text()

# The flags that the launch commands in vllm-ascend's documentation use most.
COMMON = """tensor-parallel-size port max-model-len served-model-name gpu-memory-utilization trust-remote-code
max-num-seqs max-num-batched-tokens additional-config host enable-expert-parallel quantization
data-parallel-size compilation-config speculative-config seed data-parallel-address enable-prefix-caching
data-parallel-rpc-port kv-transfer-config enforce-eager data-parallel-rank reasoning-parser tool-call-parser
data-parallel-size-local enable-auto-tool-choice distributed-executor-backend safetensors-load-strategy
block-size data-parallel-start-rank dtype headless model-loader-extra-config tokenizer-mode
enable-chunked-prefill async-scheduling hf-overrides limit-mm-per-prompt eplb-config model device
disable-log-requests enable-reasoning swap-space"""


def rows(heading):
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [line for line in section.splitlines() if line.startswith("| `")]


def flags_under(heading):
    return {flag for row in rows(heading) for flag in re.findall(r"`(--[\w-]+)`", row.split("|")[1])}


def row_for(group):
    brackets = {name: f" ({', '.join(map(str, values))})" for name, values in group.neutral.items()}
    flags = ", ".join(f"`{flag_for(name)}`{brackets.get(name, '')}" for name in group.shapes)
    return f"| {flags} | {group.reason[0].upper()}{group.reason[1:]}. |"


@pytest.mark.parametrize(("heading", "groups"), [("Ignored with a warning", IGNORED), ("Refused", REFUSED)])
def test_each_group_has_its_row(heading, groups):
    assert rows(heading) == [row_for(group) for group in groups]


def test_short_forms_and_variables_are_listed():
    assert rows("Spellings") == [f"| `{alias}` | `{flag_for(name)}` |" for alias, name in ALIASES.items()]
    (row,) = [row for row in rows("Environment variables") if "No effect" in row]
    assert tuple(re.findall("`(.*?)`", row)) == WITHOUT_EFFECT


def test_flags_called_supported_exist():
    real = {flag_for(member.name) for member in fields(EngineOptions) + fields(ServerOptions)}
    assert flags_under("Supported") - real == {"--config"}


def test_the_servers_flags_have_an_outcome_under_the_other_commands():
    assert {member.name for member in fields(ServerOptions)} <= SHAPES.keys()


def test_every_common_flag_has_an_outcome():
    listed = flags_under("Supported") | flags_under("Ignored with a warning") | flags_under("Refused")
    assert {f"--{name}" for name in COMMON.split()} <= listed
