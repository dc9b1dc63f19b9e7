import shlex

import pytest

from jumar.cli.main import parse

SAMPLE = """\
model: my_model
max_model_len: 8k
tensor-parallel-size: 2
revision: 1.10
trust-remote-code: yes
enable-prefix-caching: false
no-verify-graphs: true
chat: false
tokenizer:
prompt: [ünï, "-x"]
stop: [a, no]
swap-space: 4
lora-modules: []
hf-overrides: '{"a_b": 1}'
hf-overrides.sizes: [1, 2]
compilation-config:
  cudagraph_mode: FULL
  cudagraph_capture_sizes:
    - 16
    - 32
  a: &shared {theta: 1e6, quoted: "1", day: 2024-13-45, fuse: off, none: ~}
  b: {<<: *shared, fuse: on}
"""
SHARED = {"theta": 1e6, "quoted": "1", "day": "2024-13-45", "fuse": False, "none": None}
COMPILATION = {
    "cudagraph_mode": "FULL",
    "cudagraph_capture_sizes": [16, 32],
    "a": SHARED,
    "b": SHARED | {"fuse": True},
}


@pytest.fixture
def read(tmp_path):
    def read(content, line=""):
        path = tmp_path / "launch.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return vars(parse(["generate", "--config", str(path), *shlex.split(line)])[1])

    return read


def test_a_file_gives_every_kind_of_value(read, caplog):
    assert read(SAMPLE) == read(
        "",
        "my_model --max-model-len 8k -tp 2 --revision 1.10 --trust-remote-code --no-enable-prefix-caching "
        "--no-verify-graphs --prompt ünï --prompt=-x --stop a no",
    ) | {"hf_overrides": {"a_b": 1, "sizes": [1, 2]}, "compilation_config": COMPILATION}
    assert sum("--swap-space has no effect" in message for message in caplog.messages) == 1


def test_the_command_line_wins(read):
    args = read(
        SAMPLE, "other -tp 4 --enable-prefix-caching --stop z --hf-overrides {} -cc.cudagraph_mode=NONE"
    )
    assert args == read(SAMPLE) | {
        "model": "other",
        "tensor_parallel_size": 4,
        "enable_prefix_caching": True,
        "stop": ["z"],
        "hf_overrides": {},
        "compilation_config": COMPILATION | {"cudagraph_mode": "NONE"},
    }


def test_the_command_line_can_take_back_a_refused_flag(read):
    assert read("data-parallel-size: 2\nheadless: true", "m --prompt a -dp 1 --no-headless")["model"] == "m"


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("\n", "\r\n"),
        "\n# a comment\n---\n" + SAMPLE.replace("\n", "  \n\n"),
        SAMPLE.rstrip(),
    ],
    ids=["BOM", "UTF-16", "CRLF", "blank lines", "no last newline"],
)
def test_files_as_editors_save_them(content, read):
    assert read(content) == read(SAMPLE)


def test_a_tag_constructs_nothing(read):
    args = read("hf-overrides: {a: !!python/object/apply:os.getpid []}", "m --prompt a")
    assert args["hf_overrides"] == {"a": []}


def doubling(template, levels):
    lines = [f" a{n}: &a{n} " + template.replace("*", f"*a{n - 1}") for n in range(1, levels)]
    return "\n".join(["hf-overrides:", " a0: &a0 {x: y}", *lines])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("- model", "must map flags to values"),
        ("seed: 1\napi-key: SECRET: 1", "not valid YAML at line 2"),
        ("seed: 1\n---\nseed: 2", "single document"),
        ("<<: 1", "not valid YAML at line 1"),
        (b"model: caf\xe9", "UTF-8"),
        ('model: "\\UFFFFFFFF"', "a character"),
        ("[a]: 1", "not a name"),
        ("max-model-length: 1", "did you mean --max-model-len?"),
        ("config: launch.yaml", "belongs on the command line"),
        ("api-key:", "api-key is empty"),
        ("seed: [1, 2]", "one value, not a list"),
        ("enforce-eager: 2", "must be true or false"),
        pytest.param("#" * 300_000, "larger than", id="large"),
        pytest.param("seed: " + "[" * 50 + "]" * 50, "levels deep", id="deep"),
        pytest.param("seed:\n" + "- " * 5000, "levels deep", id="beyond the stack"),
        pytest.param("hf-overrides: &a {a: *a}", "levels deep", id="endless"),
        pytest.param(doubling("[*, *]", 18), "aliases expand", id="alias bomb"),
        pytest.param(doubling("{<<: [*, *]}", 15).replace("y", "y" * 99), "aliases expand", id="merge bomb"),
        pytest.param(f"stop: [&a {'x' * 9999}{', *a' * 99}]", "aliases expand", id="long aliases"),
    ],
)
def test_a_wrong_file_is_one_line_that_names_it(content, message, read, capsys):
    with pytest.raises(SystemExit, match="2"):
        read(content, "m --prompt a")
    (line,) = capsys.readouterr().err.splitlines()
    assert "launch.yaml: " in line and message in line and "SECRET" not in line
