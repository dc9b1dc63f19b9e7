import subprocess
import sys

import pytest

from jumar.cli.flags import engine_keywords, sampling_keywords
from jumar.cli.main import COMMANDS, main, parse
from jumar.config.options import EngineOptions


def test_engine_flags_in_every_spelling():
    flags = (
        "--max_model_len=2K --no-enable_prefix-caching --enforce-eager --dtype half --revision=a_b --seed -3"
    )
    _, args = parse(["bench", "my_model", *flags.split(), "--hf-overrides", '{"a_b": [1]}'])
    assert EngineOptions(**engine_keywords(args)) == EngineOptions(
        "my_model",
        max_model_len=2048,
        enable_prefix_caching=False,
        enforce_eager=True,
        dtype="float16",
        revision="a_b",
        seed=-3,
        hf_overrides={"a_b": [1]},
    )


def test_only_the_sampling_flags_given_are_passed_on():
    flags = "--prompt a --top_k -1 --stop 1 b --stop c --stop-token-ids 5 --min-tokens 99 --seed 1"
    _, args = parse(["generate", "m", *flags.split()])
    expected = {"top_k": -1, "stop": ["1", "b", "c"], "stop_token_ids": [5], "min_tokens": 99}
    assert sampling_keywords(args) == expected


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_the_commands_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    without_an_engine = {"bench serve": "--base-url", "check --self-test": "--dtype"}
    without_an_engine |= {"cache": "List the saved starts", "cache clear": "Delete the saved starts"}
    assert without_an_engine.get(command, "--no-enable-prefix-caching") in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("chat m --max-model-length=5", "--max-model-length; did you mean --max-model-len?"),
        ("chat m --hf-overrides {a}", "not valid JSON"),
        ("generate m", "--prompt"),
        ("fly", "invalid choice"),
    ],
)
def test_an_unreadable_command_line_is_one_line(argv, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("generate ./absent --prompt a --top-p 2", "top_p must be"),
        ("chat ./absent --max-num-seqs many", "max_num_seqs must be an integer"),
        ("bench ./absent --repeats 0", "--repeats"),
        ("chat ./absent", "absent"),
        ("bench ./absent", "absent"),
    ],
)
def test_a_deliberate_error_is_one_line(argv, message):
    result = subprocess.run([sys.executable, "-m", "jumar", *argv.split()], capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert line.startswith("jumar: error: ") and message in line
