"""Models and back ends from other packages."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jumar import ConfigError, ModelError, ModelRegistry
from jumar.backends.cpu.backend import CpuBackend
from jumar.models.qwen3 import Qwen3ForCausalLM
from jumar.ops.backend import find_backend
from jumar.plugins import GENERAL_GROUP, load_plugins
from tests.support.checkpoints import save_tiny
from tests.support.sim.harness import run_engine, transformers_answers

EXAMPLE = Path(__file__).parent.parent / "examples" / "plugin"


@pytest.fixture(autouse=True)
def fresh_registry(monkeypatch):
    for name, value in vars(type(ModelRegistry)()).items():
        monkeypatch.setattr(ModelRegistry, name, value)
    for variable in ("JUMAR_PLUGINS", "VLLM_PLUGINS"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture(scope="module")
def example_site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    source = shutil.copytree(EXAMPLE, folder / "source")  # a build writes beside its source
    flags = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, source], check=True)
    return folder / "site"


@pytest.fixture
def example(example_site, monkeypatch):
    monkeypatch.syspath_prepend(example_site)


@pytest.fixture
def declare(tmp_path, monkeypatch):
    """Installs entry points of one group."""

    def declare(group, **targets):
        folder = tmp_path / "declared-1.0.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text("Name: declared\nVersion: 1.0\n")
        lines = [f"[jumar.{group}_plugins]", *(f"{name} = {target}" for name, target in targets.items())]
        (folder / "entry_points.txt").write_text("\n".join(lines))
        monkeypatch.syspath_prepend(tmp_path)

    return declare


def test_the_examples_model_answers_as_transformers_does_on_both_back_ends(example, tmp_path, monkeypatch):
    folder = save_tiny(tmp_path, "arcee")
    expected = transformers_answers(folder)
    for present, mode in [("", "FULL"), ("1", "PIECEWISE")]:
        monkeypatch.setenv("PLAIN_TORCH", present)
        report, answers, warnings = run_engine(folder, max_num_batched_tokens=64, max_model_len=64)
        assert (answers, report["mode"], report["steps"]["eager"], warnings) == (expected, mode, 0, [])


@pytest.mark.heavy
def test_the_examples_model_runs_as_a_pipeline(example, tmp_path):
    folder = save_tiny(tmp_path, "arcee")
    options = {"max_num_batched_tokens": 64, "max_model_len": 64, "pipeline_parallel_size": 2}
    report, answers, warnings = run_engine(folder, **options)
    assert (answers, report["verified"], warnings) == (transformers_answers(folder), True, [])


def test_a_device_that_is_present_is_preferred_to_the_cpu(example, monkeypatch):
    with pytest.raises(ConfigError, match=r"'plain_torch' is available.*one of: cpu\."):
        find_backend("plain_torch")
    monkeypatch.setenv("PLAIN_TORCH", "1")
    assert find_backend().__name__ == find_backend("plain_torch").__name__ == "PlainTorchBackend"
    assert find_backend("cpu") is CpuBackend


@pytest.mark.parametrize(
    ("variables", "loaded"),
    [
        ({}, True),
        ({"JUMAR_PLUGINS": ""}, False),
        ({"VLLM_PLUGINS": "ascend"}, False),
        ({"VLLM_PLUGINS": "example_models"}, True),
        ({"JUMAR_PLUGINS": "plain_torch, example_models", "VLLM_PLUGINS": ""}, True),
        ({"JUMAR_PLUGINS": "", "VLLM_PLUGINS": "example_models"}, False),
    ],
)
def test_the_environment_filters_outside_plugins_only(example, monkeypatch, variables, loaded):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    supported = ModelRegistry.get_supported_archs()
    assert ("ArceeForCausalLM" in supported) == loaded
    assert "Qwen3ForCausalLM" in supported and find_backend() is CpuBackend


def test_a_plugin_that_cannot_be_imported_is_named_and_can_be_left_out(declare, monkeypatch):
    declare("general", absent="no_such_module:register")
    with pytest.raises(ConfigError, match=r"'absent'.*JUMAR_PLUGINS"):
        ModelRegistry.get_supported_archs()
    monkeypatch.setenv("JUMAR_PLUGINS", "")
    assert list(load_plugins(GENERAL_GROUP)) == ["builtin_models"]


def faulty():
    raise OSError("libdriver.so is missing")


@pytest.mark.parametrize(
    ("group", "use"), [("general", ModelRegistry.get_supported_archs), ("platform", find_backend)]
)
def test_a_plugin_that_raises_is_named(declare, group, use):
    declare(group, faulty=f"{__name__}:faulty")
    with pytest.raises(ConfigError, match=r"'faulty'.*libdriver.so is missing.*JUMAR_PLUGINS"):
        use()


def test_the_callers_registration_outlasts_the_built_in_one(tiny_model):
    built = []

    class Mine(Qwen3ForCausalLM):
        def build_norm(self):
            built.append(self)
            return super().build_norm()

    ModelRegistry.register_model("Qwen3ForCausalLM", Mine)
    run_engine(tiny_model)
    assert built


@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        ("jumar.models.qwen3.Qwen3ForCausalLM", ConfigError, 'as "module:Class"'),
        ("no_such_module:Model", ConfigError, "Is its package installed"),
        ("torch.nn:Linear", ModelError, "must subclass"),
    ],
)
def test_a_bad_registration_is_explained(tiny_model, target, error, message):
    with pytest.raises(error, match=message):
        ModelRegistry.register_model("Qwen3ForCausalLM", target)
        run_engine(tiny_model)
