"""The package as users get it: built, installed elsewhere, and run away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from jumar import LLM, SamplingParams
from jumar.backends.cpu.native import runnable_builds
from tests.support.mock_hub import MODEL, MockHub
from tests.support.server import HELLO, Server

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[1]
JUNK = [
    "build/old.o",
    ".venv/lib/big.so",
    "src/jumar/__pycache__/llm.pyc",
    "notes.txt",
    "models/a.safetensors",
]
SCHEMA = {
    "type": "object",
    "properties": {"sure": {"type": "boolean"}},
    "required": ["sure"],
    "additionalProperties": False,
}
JSON_ANSWER = {"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True}, "max_tokens": 100}
SCRIPT = f"""
import json
import sys
import jumar
llm = jumar.LLM(sys.argv[1], graph_fallback="error")
plain = llm.generate("A rope", jumar.SamplingParams(temperature=0))
chat = llm.chat({HELLO}, jumar.SamplingParams(temperature=0))
structured = llm.chat({HELLO}, jumar.SamplingParams(temperature=0, **{JSON_ANSWER}))
print(json.dumps([output.outputs[0].text for output in plain + chat + structured]))
for name, module in list(sys.modules.items()):
    assert not name.startswith("jumar") or module.__file__.startswith(sys.prefix), module
"""


def run(*command, cwd, **environment):
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_", "VLLM_"))
    }
    done = subprocess.run(command, cwd=cwd, env=inherited | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, with what a developer leaves lying around beside it."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Snapshot"]):
        run("git", *arguments, cwd=folder)
    for name in JUNK:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def build(kind, repository, folder):
    run(sys.executable, "-m", "build", f"--{kind}", "--outdir", folder, cwd=repository)
    (built,) = folder.iterdir()
    return built


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    return build("wheel", repository, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def sdist(repository, tmp_path_factory):
    return build("sdist", repository, tmp_path_factory.mktemp("sdist"))


@pytest.fixture(scope="module")
def git_url(repository):
    return f"git+{repository.as_uri()}"


def requirements(wheel):
    (distribution,) = metadata.distributions(path=[str(wheel)])
    return [Requirement(line) for line in distribution.requires]


def bounds(requirement):
    return {clause.operator: clause.version for clause in requirement.specifier}


@pytest.fixture(scope="module", params=["wheel", "sdist", "git_url", "oldest"])
def programs(request, tmp_path_factory):
    """The `bin` of a new environment with the package, and what pip makes of its declared dependencies.

    pip takes the newest that are allowed, except in "oldest". torch is always ours, since its default build is huge.
    """
    source, pins = request.param, {}
    if source == "oldest":
        if sys.version_info >= (3, 12):
            pytest.skip("the oldest dependencies have no wheels for this Python")
        source = "wheel"
        declared = requirements(request.getfixturevalue(source))
        pins = {each.name: bounds(each)[">="] for each in declared if not each.marker}  # extras have markers
    pins["torch"] = metadata.version("torch").split("+")[0]
    folder = tmp_path_factory.mktemp("environment")
    (folder / "pins.txt").write_text("".join(f"{name}=={version}\n" for name, version in pins.items()))
    venv.create(folder, with_pip=True)
    pip = folder / "bin/pip", "install", "--no-compile", "--constraint", "pins.txt"
    run(*pip, request.getfixturevalue(source), cwd=folder)
    yield folder / "bin"
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def expected(tiny_model):
    """What the checkout answers to a prompt, to a chat, and to a chat with a schema."""
    with LLM(tiny_model) as llm:
        outputs = llm.generate("A rope", SamplingParams(temperature=0))
        outputs += llm.chat(HELLO, SamplingParams(temperature=0))
        outputs += llm.chat(HELLO, SamplingParams(temperature=0, **JSON_ANSWER))
    texts = [output.outputs[0].text for output in outputs]
    assert all(texts) and list(json.loads(texts[-1])) == ["sure"]
    return texts


def test_the_sdist_holds_the_sources_and_nothing_else(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.split("/", 1)[1] for name in archive.getnames()}
    top_level = {"CMakeLists.txt", "LICENSE", "PKG-INFO", "README.md", "csrc", "pyproject.toml", "src"}
    assert {name.split("/")[0] for name in names} == top_level
    assert not names & set(JUNK)


def test_one_wheel_serves_every_python(wheel):
    assert "-py3-none-" in wheel.name
    assert not wheel.name.endswith("-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        others = {
            name
            for name in archive.namelist()
            if not name.endswith((".py", "/")) and ".dist-info" not in name
        }
    assert {f"jumar/backends/cpu/libjumar_{name}.so" for name in runnable_builds()} <= others
    assert {name for name in others if not name.endswith(".so")} == {"jumar/py.typed"}


def test_the_wheel_bounds_every_dependency(wheel):
    assert [str(each) for each in requirements(wheel) if not {">=", "<"} <= bounds(each).keys()] == []


def test_the_library_answers(programs, tiny_model, expected, tmp_path):
    assert json.loads(run(programs / "python", "-c", SCRIPT, tiny_model, cwd=tmp_path)) == expected


def test_the_command_answers(programs, tiny_model, expected, tmp_path):
    flags = "--prompt", "A rope", "--temperature", "0", "--max-tokens", "16"
    assert expected[0].strip() in run(programs / "jumar", "generate", tiny_model, *flags, cwd=tmp_path)


def test_a_model_comes_from_a_hub(request, programs, tiny_model, tmp_path):
    names = {"config.json", "tokenizer.json", "tokenizer_config.json"}
    hub = MockHub()
    request.addfinalizer(hub.stop)
    hub.publish({name: (tiny_model / name).read_text() for name in sorted(names)})
    settings = {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }
    flags = "--load-format", "dummy", "--chat", "--prompt", "Hello", "--max-tokens", "1"
    run(programs / "jumar", "generate", MODEL, *flags, cwd=tmp_path, **settings)
    assert hub.files_requested >= names


def test_the_server_answers(programs, tiny_model, expected, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("served-model-name: installed\n")
    launch = {"python": programs / "python", "program": [programs / "jumar"], "env": {"PYTHONPATH": ""}}
    with Server(tiny_model, "--config", config, **launch) as server:
        assert server.model == "installed"
        chunks = server.chat(temperature=0, max_tokens=16, stream=True)
        assert expected == [
            server.complete("A rope", temperature=0).choices[0].text,
            "".join(chunk.choices[0].delta.content or "" for chunk in chunks),
            server.chat(temperature=0, **JSON_ANSWER).choices[0].message.content,
        ]
        assert server.metric("vllm:request_success_total") == 3
