import os
import shlex
import subprocess
import sys
from contextlib import suppress
from dataclasses import fields

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jumar import LLM, ConfigError
from jumar.cli.flags import Flag, engine_keywords, flag_for
from jumar.cli.main import COMMANDS, Command, parse
from jumar.config import environment
from jumar.config.options import EngineOptions
from jumar.config.vllm_flags import ALIASES, IGNORED, REFUSED, SHAPES, Shape

EXAMPLES = {Shape.SWITCH: "", Shape.VALUE: "7", Shape.LIST: "a b", Shape.JSON: "'{\"a\": 1}'"}
AWKWARD_WORDS = """m -- - -O -O3 -cc -cc. -cc.a -cc.a+ -cc.a.b -tp -dp --model --model= --stop --hf-overrides
--no-enforce-eager --headless --ignore-patterns -sc -sc.a {} [] [ null 1 ² ="""


def read(line, command="bench"):
    return parse([*command.split(), *shlex.split(line)])[1]


def options(line):
    return engine_keywords(read(line))


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


@pytest.fixture
def complaint(capsys, caplog):
    def complaint(line, command="bench"):
        with pytest.raises(SystemExit, match="2"):
            read(line, command)
        (message,) = capsys.readouterr().err.splitlines()
        assert not warnings(caplog)
        return message

    return complaint


@pytest.mark.parametrize("command", ["check", "bench", "chat", "generate --prompt a"])
def test_a_pasted_command_works_under_every_subcommand(command, caplog):
    line = """my_model --tensor_parallel_size 4 --dtype auto --trust_remote_code --quantization ascend
        --enable-expert-parallel --compilation_config '{"cudagraph_capture_sizes": [16, 32, 64, 128]}'
        --port 8000 --data-parallel-size 1 --no-enable-prefix-caching --additional_config='{
            "enable_cpu_binding": true
        }'"""
    assert EngineOptions(**engine_keywords(read(line, command))) == EngineOptions(
        "my_model",
        tensor_parallel_size=4,
        trust_remote_code=True,
        quantization="ascend",
        enable_expert_parallel=True,
        compilation_config={"cudagraph_capture_sizes": [16, 32, 64, 128]},
        enable_prefix_caching=False,
    )
    ignored = ["--additional-config"] if command == "check" else ["--port", "--additional-config"]
    assert [warning.split()[0] for warning in warnings(caplog)] == ignored


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m -tp 2 -q=ascend", {"tensor_parallel_size": 2, "quantization": "ascend"}),
        ("-ep m -tp 2 -tp=4", {"enable_expert_parallel": True, "tensor_parallel_size": 4}),
        ("--model m --seed -1", {"seed": -1}),
        ("m --model=m --kv_cache_memory 2G", {"kv_cache_memory_bytes": "2G"}),
        ("--revision=--a_b=c.d -- m", {"revision": "--a_b=c.d"}),
        ("m --enforce-eager --no_enforce_eager", {"enforce_eager": False}),
        ("m --enforce-eager=False", {"enforce_eager": False}),
        ("m --hf_overrides.a_b.c-d 1e6", {"hf_overrides": {"a_b": {"c-d": 1e6}}}),
        ("m --hf-overrides.a=True --hf-overrides.b '\"1\"'", {"hf_overrides": {"a": True, "b": "1"}}),
    ],
)
def test_spellings(line, expected):
    assert options(line) == {"model": "m", **expected}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-O3", {"level": 3}),
        ("-O 0", {"level": 0}),
        ("-O=1 -O.cudagraph_mode=FULL", {"level": 1, "cudagraph_mode": "FULL"}),
        ("-O '{\"a\": 1}' -O2", {"a": 1, "level": 2}),
        ("-cc.a=[1,2] -cc.a+ 3,4 -cc.a+=5 -cc.b+ x", {"a": [1, 2, 3, 4, 5], "b": ["x"]}),
        ('-cc.a.b=2 --compilation_config \'{"a": {"b": 1, "c_d": 1}}\'', {"a": {"b": 2, "c_d": 1}}),
        ("-cc '{\"a\": 1}' -cc '{\"b\": 1}'", {"b": 1}),
    ],
)
def test_compilation_config_is_gathered_from_its_parts(line, expected):
    assert options(f"m {line}")["compilation_config"] == expected


def test_values_that_start_with_a_dash_are_kept_as_typed():
    args = read("m --prompt '--max_model_len is what?' --prompt=-tp --stop --- -1", "generate")
    assert (args.prompt, args.stop) == (["--max_model_len is what?", "-tp"], ["---", "-1"])


def test_an_ignored_flag_warns_once_and_never_takes_the_model(caplog):
    for group in IGNORED:
        for name, shape in group.shapes.items():
            caplog.clear()
            flag = f"{flag_for(name)} {EXAMPLES[shape]}"
            line = f"m {flag}" if name == "api_key" else f"--{name}=1 {flag} m"
            assert options(line) == {"model": "m"}
            assert warnings(caplog) == [f"{flag_for(name)} has no effect: {group.reason}"]


@pytest.mark.parametrize("flag", ["--async-scheduling", "--enable_chunked_prefill", "--swap-space 4"])
def test_common_flags_have_their_arity(flag):
    given = options(f"{flag} m --limit-mm-per-prompt image=2,video=0 --eplb-config.window_size 9")
    assert given == {"model": "m", "limit_mm_per_prompt": {"image": 2, "video": 0}}


def test_a_refused_flag_is_named_unless_it_asks_for_nothing(complaint, caplog):
    nothing = {Shape.SWITCH: ["false"], Shape.VALUE: [""], Shape.LIST: [], Shape.JSON: ["{}"]}
    for group in REFUSED:
        for name, shape in group.shapes.items():
            message = complaint(f"m --swap-space 4 {flag_for(name)} {EXAMPLES[shape]}")
            assert flag_for(name) in message and group.reason in message
            for value in group.neutral.get(name, nothing[shape]):
                assert options(f"{flag_for(name)}={value} m") == {"model": "m"}
    assert not warnings(caplog)


def test_all_refusals_come_at_once_and_without_values(complaint):
    message = complaint("m -dcp 2 --headless --hf-token SECRET --kv-transfer-config.kv_role SECRET")
    for flag in (
        "--decode-context-parallel-size (other than 1)",
        "--headless",
        "--hf-token",
        "--kv-transfer",
    ):
        assert flag in message
    assert "SECRET" not in message


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --tensor_paralel_size=2", "--tensor-paralel-size; did you mean --tensor-parallel-size?"),
        ("m --swap-spce 4", "did you mean --swap-space?"),
        ("m --no-enable-prefix-cache", "did you mean --no-enable-prefix-caching?"),
        ("m --no-seed", "unknown argument --no-seed"),
        ("m -seed 1", "unknown argument -seed"),
        ("--seed 1", "MODEL is missing"),
        ("--api-key first second", "MODEL is missing: put it before --api-key"),
        ("--ignore-patterns a b --cuda-graph-sizes 1 2", "MODEL is missing"),
        ("m --model n", "unexpected argument 'n'"),
        ("m --enforce-eager true", "unexpected argument 'true'"),
        ("m --swap-space", "--swap-space needs a value"),
        ("m -tp --enforce-eager", "--tensor-parallel-size needs a value"),
        ("m --enforce-eager=maybe", "--enforce-eager: must be true or false"),
        ("m --dtype.a 1", "--dtype takes no dotted keys"),
        ("m --additional-config '{\n'", "--additional-config: not valid JSON"),
        ("m -cc.a=[1,", "--compilation-config: not valid JSON"),
        ("m -cc [1] -cc.a=1", "not a JSON object"),
        ("m -cc.a=1 -cc.a.b=1", "not a JSON object"),
        ("m -cc.a=1 -cc.a+=1", "not a list"),
        ("m -cc.a..b=1", "key is empty"),
        pytest.param(f"m -cc{'.a' * 5000}=1", "levels deep", id="deep keys"),
        pytest.param(f"m -cc {'[' * 100}{']' * 100}", "levels deep", id="deep JSON"),
        pytest.param(f"m -cc {'[' * 100_000}", "levels deep", id="JSON beyond the stack"),
        ("m --config a --config b", "the --config file is already 'a'"),
        ("m --config 'a\nb'", "cannot be read"),
    ],
)
def test_a_wrong_shape_is_one_clear_line(line, message, complaint):
    assert message in complaint(line)


def test_our_own_lists_never_give_a_word_back(complaint):
    assert "put it before --stop" in complaint("--stop a b", "chat")


@settings(max_examples=200)
@given(st.lists(st.sampled_from(AWKWARD_WORDS.split()), max_size=6))
def test_no_command_line_ends_in_a_traceback(words):
    with suppress(SystemExit, ConfigError):
        EngineOptions(**engine_keywords(parse(["chat", *words])[1]))


def test_a_command_keeps_its_own_flags_and_may_have_two_words(monkeypatch, caplog):
    flags = [*COMMANDS["bench"].flags, Flag("port", "", read=int), Flag("chat_template", "")]
    monkeypatch.setitem(COMMANDS, "check twice", Command("", flags, print))
    args = read("m --port 1 --chat_template t", "check twice")
    assert (args.model, args.port, args.chat_template, warnings(caplog)) == ("m", 1, "t", [])


def test_help_imports_neither_torch_nor_yaml():
    command = [sys.executable, "-X", "importtime", "-m", "jumar", "check", "--help=all"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--config FILE" in result.stdout
    assert "jumar.cli.launch" in imported and not imported & {"torch", "yaml"}


def test_the_table_has_each_flag_once_and_none_of_the_engines():
    engine = {member.name for member in fields(EngineOptions)}
    assert len(SHAPES) == sum(len(group.shapes) for group in IGNORED + REFUSED)
    assert not engine & SHAPES.keys()
    assert set(ALIASES.values()) <= engine | SHAPES.keys() | {"input_file", "output_file"}


def test_replicas_on_ray_are_workers_on_ray(caplog):
    def backend(line):
        return EngineOptions(**options(line)).distributed_executor_backend

    assert backend("m -dp 2 -dpb ray") == backend("m -dpb mp --distributed-executor-backend ray") == "ray"
    assert backend("m --data-parallel-backend mp") is None and not warnings(caplog)
    with pytest.raises(ConfigError, match="Leave out distributed_executor_backend='mp'"):
        backend("m -dpb ray --distributed-executor-backend mp")


def test_keywords_that_only_tune_warn(caplog):
    tuning = {"disable_log_stats": True, "swap_space": 4, "enable_chunked_prefill": True}
    neutral = {
        "generation_config": "auto",
        "enable_prompt_adapter": False,
        "nnodes": np.int64(1),
        "speculative_config": None,
    }
    assert EngineOptions.from_keywords({"model": "m", **tuning, **neutral}) == EngineOptions("m")
    assert [warning.split()[0] for warning in warnings(caplog)] == list(tuning)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"enable_prompt_adapter": True}, "enable_prompt_adapter is not supported"),
        ({"config_format": "mistral"}, r"config_format \(other than auto or hf\) is not supported"),
        ({"data_parallel_rank": np.ones(2)}, "data_parallel_rank"),
        ({"quantization": "hqq"}, "one of ascend, awq, compressed-tensors, .*, got 'hqq'"),
        ({"swap_spce": 4}, "did you mean swap_space"),
    ],
)
def test_keywords_that_change_results_are_refused_before_the_model_is_sought(keywords, message):
    with pytest.raises(ConfigError, match=message):
        LLM("./absent", **keywords)


@pytest.mark.parametrize("start", [lambda: read("m"), lambda: EngineOptions.from_keywords({"model": "m"})])
def test_variables_without_effect_get_one_note(start, monkeypatch, caplog):
    names = ["VLLM_USE_V1", "VLLM_ASCEND_ENABLE_MLAPO", "VLLM_USE_MODELSCOPE", "HCCL_BUFFSIZE"]
    monkeypatch.setattr(os, "environ", dict.fromkeys(names, "1"))
    environment._note_once.cache_clear()
    start()
    start()
    (note,) = caplog.messages
    assert note.endswith("no effect here: VLLM_ASCEND_ENABLE_MLAPO, VLLM_USE_V1")
