"""The package as users get it: built, installed elsewhere, and run away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from jumar import LLM, SamplingParams
from jumar.backends.cpu.native import runnable_builds

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[1]
JUNK = [
    "build/old.o",
    ".venv/lib/big.so",
    "src/jumar/__pycache__/llm.pyc",
    "notes.txt",
    "models/a.safetensors",
]
SCRIPT = """
import sys
import jumar
llm = jumar.LLM(sys.argv[1], graph_fallback="error")
print(llm.generate("A rope", jumar.SamplingParams(temperature=0))[0].outputs[0].token_ids)
for name, module in list(sys.modules.items()):
    assert not name.startswith("jumar") or module.__file__.startswith(sys.prefix), module
assert "_editable_skbc_jumar" not in sys.modules
"""


def run(*command, cwd):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))
    }
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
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
    run(sys.executable, "-m", "build", "--no-isolation", f"--{kind}", "--outdir", folder, cwd=repository)
    (built,) = folder.iterdir()
    return built


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    return build("wheel", repository, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def sdist(repository, tmp_path_factory):
    return build("sdist", repository, tmp_path_factory.mktemp("sdist"))


@pytest.fixture
def git_url(repository):
    return f"git+{repository.as_uri()}"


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


@pytest.mark.parametrize("source", ["wheel", "sdist", "git_url"])
def test_an_installed_copy_generates(request, tiny_model, tmp_path, source):
    prefix = tmp_path / "venv"
    venv.create(prefix)
    python = prefix / "bin/python"
    # The dependencies are borrowed. Python does not follow a borrowed folder's own .pth files, which are
    # what makes an editable install importable.
    packages = run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=tmp_path)
    Path(packages.strip(), "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(
        python,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--ignore-installed",
        request.getfixturevalue(source),
        cwd=tmp_path,
    )

    with LLM(tiny_model) as llm:
        expected = llm.generate("A rope", SamplingParams(temperature=0))[0].outputs[0]
    assert run(python, "-c", SCRIPT, tiny_model, cwd=tmp_path).strip() == str(expected.token_ids)
    flags = "--prompt", "A rope", "--temperature", "0", "--max-tokens", "16"
    assert expected.text.strip() in run(prefix / "bin/jumar", "generate", tiny_model, *flags, cwd=tmp_path)
