"""Folders, and which of a model's files are its weights."""

from pathlib import Path

import pytest

from jumar.errors import ModelError
from jumar.loading.hub import ModelSource
from jumar.loading.model_config import load_model_config
from tests.support.checkpoints import index_of, write_folder

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"


def empty(*names):
    return dict.fromkeys(names, "")


def test_a_folder_under_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_folder(tmp_path / "my model", empty("config.json", "original/params.json"))
    for name in ("~/my model", Path("~/my model")):
        source = ModelSource(name)
        assert source.name == "~/my model"
        assert source.filenames() == ["config.json"]
        assert source.file("config.json") == tmp_path / "my model" / "config.json"
        assert source.file("tokenizer.json") is None


@pytest.mark.parametrize("name", ["./absent", "/absent/model", "~/absent", "a/b/c", "a/", "a b", Path("a/b")])
def test_a_path_that_does_not_exist_is_not_taken_for_a_hub_id(name):
    with pytest.raises(ModelError, match="no folder"):
        ModelSource(name)


def test_an_empty_name_is_not_the_current_folder():
    with pytest.raises(ModelError, match="empty"):
        ModelSource("")


def test_only_a_gguf_file_is_a_model(tmp_path):
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(ModelError, match="is a file, but not a GGUF one"):
        load_model_config(ModelSource(tmp_path / "model.safetensors"))
    with pytest.raises(ModelError, match=r"no file 'models/absent\.gguf'"):
        ModelSource("models/absent.gguf")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (empty(SINGLE, "pytorch_model.bin", "original/a.safetensors", "other.safetensors"), [SINGLE]),
        (empty(*SHARDS, "extra.safetensors") | {INDEX: index_of(*SHARDS, SHARDS[0])}, SHARDS),
        (empty(*SHARDS, "consolidated.safetensors", "adapter_model.safetensors", f"._{SHARDS[0]}"), SHARDS),
        (empty("consolidated.safetensors"), ["consolidated.safetensors"]),
        (empty(SINGLE) | {INDEX: index_of(*SHARDS)}, [SINGLE]),
        (empty("parts/a.safetensors") | {INDEX: index_of("./parts/a.safetensors")}, ["parts/a.safetensors"]),
        (
            empty(*SHARDS, "a.safetensors")
            | {INDEX: index_of(*SHARDS), "a.safetensors.index.json": index_of("a.safetensors")},
            SHARDS,
        ),
        (
            empty("w8a8-1.safetensors", "unused.safetensors")
            | {
                INDEX: index_of(*SHARDS),
                "quant_model_weight_w8a8.safetensors.index.json": index_of("w8a8-1.safetensors"),
            },
            ["w8a8-1.safetensors"],
        ),
        (
            empty("m-0-of-2.safetensors", "m-1-of-2.safetensors"),
            ["m-0-of-2.safetensors", "m-1-of-2.safetensors"],
        ),
    ],
    ids=[
        "single",
        "index",
        "no index",
        "consolidated",
        "stale index",
        "subfolder",
        "two",
        "ascend",
        "from 0",
    ],
)
def test_the_checkpoints_files_are_chosen(tmp_path, files, expected):
    assert write_folder(tmp_path, files).weight_files() == [tmp_path / name for name in expected]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (empty("config.json"), "no safetensors weights. Add"),
        (empty("pytorch_model.bin"), "only pytorch_model.bin"),
        (empty("config.json", "model-q4.gguf"), "only model-q4.gguf. To run a GGUF file, name it"),
        (empty(SHARDS[0]) | {INDEX: index_of(*SHARDS)}, f"no {SHARDS[1]}"),
        ({INDEX: index_of(*SHARDS)}, f"no {SHARDS[0]}"),
        (empty(SHARDS[0]), f"no {SHARDS[1]}"),
        ({INDEX: {"weight_map": []}}, "must have a weight_map"),
        ({INDEX: index_of("../model.safetensors")}, "not a safetensors file inside"),
        ({SINGLE: "version https://git-lfs.example/spec/v1\nsize 1\n"}, "git lfs pull"),
    ],
)
def test_unusable_weights_get_a_clear_error(tmp_path, files, message):
    with pytest.raises(ModelError, match=message):
        write_folder(tmp_path, files).weight_files()


def test_an_unreadable_folder(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(ModelError, match=r"Cannot read .*loop"):
        ModelSource(tmp_path).filenames("loop")
