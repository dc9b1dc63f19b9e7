"""Each hub's real client, against a mock server."""

import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants, hf_hub_download

from jumar.errors import ModelError
from jumar.loading.hub import ModelSource
from tests.loading.folders import index_of
from tests.loading.mock_hub import GATED_MODEL, MODEL, MockHub

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
FILES = {
    "config.json": json.dumps({"vocab_size": 8, "max_position_embeddings": 16}),
    INDEX: index_of(*SHARDS),
    SHARDS[0]: "first",
    SHARDS[1]: "second",
    "consolidated.safetensors": "duplicate",
    "original/model.safetensors": "duplicate",
    "pytorch_model.bin": "duplicate",
}
NEWER_FILES = FILES | {"config.json": "{}", SHARDS[0]: "newer"}

hugging_face_only = pytest.mark.parametrize("hub", ["huggingface"], indirect=True)
modelscope_only = pytest.mark.parametrize("hub", ["modelscope"], indirect=True)


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """A client that overlooks the mock's address must fail the test, not reach a real hub."""
    resolve = socket.getaddrinfo

    def resolve_loopback(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"A client tried to reach {host}.")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)


@pytest.fixture(params=["huggingface", "modelscope"])
def hub(request, tmp_path, monkeypatch):
    server = MockHub()
    server.publish(FILES, refs=("main", "master", "v1"))
    environment = {
        "VLLM_USE_MODELSCOPE": str(request.param == "modelscope"),
        "HF_ENDPOINT": server.url,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "MODELSCOPE_ENDPOINT": server.url,
        "MODELSCOPE_CACHE": str(tmp_path / "cache"),
        "MODELSCOPE_HOME": str(tmp_path / "home"),
        # Keeps the client from probing for a cloud region, and from retrying a closed port.
        "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
        "MODELSCOPE_REPO_TREE_PAGE_MAX_ATTEMPTS": "1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    # Both clients read their variables once in a process.
    monkeypatch.setattr("modelscope_hub.config._default_config", None)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    yield server
    server.stop()


def contents(paths):
    return [path.read_text() for path in paths]


def test_weights_are_fetched_only_when_asked_for_and_without_duplicates(hub, caplog):
    source = ModelSource(MODEL)
    assert hub.requests == []
    assert source.file("config.json").read_text() == FILES["config.json"]
    assert source.file("generation_config.json") is None
    assert source.filenames() == sorted(name for name in FILES if "/" not in name)
    assert hub.files_requested == {"config.json"}

    assert contents(source.weight_files()) == ["first", "second"]
    assert hub.files_requested == {"config.json", INDEX, *SHARDS}
    assert f"downloading {SHARDS[1]} of {MODEL} (2/2)" in caplog.text


def test_of_replicas_that_start_together_one_downloads(hub, caplog):
    sources = [ModelSource(MODEL) for _ in range(3)]
    assert all(source.file("config.json") and source.file(INDEX) for source in sources)
    with ThreadPoolExecutor(3) as threads:
        assert (
            list(map(contents, threads.map(ModelSource.weight_files, sources))) == [["first", "second"]] * 3
        )
    assert caplog.text.count("downloading model-") == len(SHARDS)


def test_a_cached_model_needs_no_request_and_no_heavy_import(hub):
    script = f"""
import sys
from jumar.loading import hub, model_config, tokenizer
source = hub.ModelSource({MODEL!r})
assert model_config.load_model_config(source).vocab_size == 8
assert len(source.weight_files()) == 2
heavy = "torch transformers modelscope requests http.client huggingface_hub.hf_api jinja2 tokenizers"
print(*(name for name in heavy.split() if name in sys.modules))
"""

    def start():
        hub.requests.clear()
        command = [sys.executable, "-c", script]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()

    start()
    assert hub.requests
    assert start() == []
    assert hub.requests == []


def test_a_partial_cache_resumes(hub):
    ModelSource(MODEL).file("config.json")
    assert contents(ModelSource(MODEL).weight_files()) == ["first", "second"]


@hugging_face_only
def test_all_files_come_from_one_commit_while_the_branch_moves(hub):
    source = ModelSource(MODEL)
    source.file("config.json")
    hub.publish(NEWER_FILES)
    assert source.file(SHARDS[0]).read_text() == "first"
    source.file(SHARDS[0]).unlink()
    assert contents(ModelSource(MODEL).weight_files()) == ["first", "second"]


@hugging_face_only
def test_a_cached_commit_that_the_hub_dropped_names_the_way_out(hub, tmp_path):
    ModelSource(MODEL).file("config.json")
    hub.refs.clear()
    hub.publish(NEWER_FILES)
    ref = tmp_path / "cache" / "models--acme--tiny" / "refs" / "main"
    with pytest.raises(ModelError, match=f"Delete {ref}"):
        ModelSource(MODEL).weight_files()
    ref.unlink()
    assert contents(ModelSource(MODEL).weight_files()) == ["newer", "second"]


@modelscope_only
def test_a_branch_that_moved_under_a_partial_cache_is_noticed(hub):
    ModelSource(MODEL).file("config.json")
    hub.publish(NEWER_FILES)
    with pytest.raises(ModelError, match=r"config\.json .* has changed"):
        ModelSource(MODEL).weight_files()


def test_revisions_are_kept_apart(hub):
    commit = hub.publish(NEWER_FILES)
    for revision, text in [(None, "newer"), ("v1", "first"), (commit, "newer"), (None, "newer")]:
        assert ModelSource(MODEL, revision).file(SHARDS[0]).read_text() == text


def test_a_download_dir_works_after_a_move_to_a_machine_with_no_network(hub, tmp_path):
    ModelSource(MODEL, download_dir=tmp_path / "here").weight_files()
    shutil.move(tmp_path / "here", tmp_path / "there")
    hub.stop()
    paths = ModelSource(MODEL, download_dir=tmp_path / "there").weight_files()
    assert contents(paths) == ["first", "second"]
    assert all(path.is_relative_to(tmp_path / "there") for path in paths)


def test_a_cache_filled_by_another_program_works_offline(hub):
    if os.environ["VLLM_USE_MODELSCOPE"] == "True":
        from modelscope.hub.file_download import model_file_download

        model_file_download(MODEL, "config.json", revision="master")
    else:
        hf_hub_download(MODEL, "config.json", endpoint=hub.url)
    hub.stop()
    source = ModelSource(MODEL)
    assert source.file("config.json").read_text() == FILES["config.json"]
    assert source.file("generation_config.json") is None
    with pytest.raises(ModelError, match=r"(?s)cached copy .* no safetensors weights.*Check the network"):
        source.weight_files()


def test_a_missing_shard_is_reported_before_any_is_downloaded(hub):
    hub.publish({name: text for name, text in FILES.items() if name != SHARDS[1]})
    with pytest.raises(ModelError, match=f"no {SHARDS[1]}"):
        ModelSource(MODEL).weight_files()
    assert hub.files_requested == {INDEX}


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("acme/absent", None, "neither a folder nor a model"),
        (MODEL, "v9", "revision 'v9'"),
        (GATED_MODEL, None, "Ask for access"),
    ],
)
def test_the_hubs_refusals_are_explained(hub, name, revision, message):
    with pytest.raises(ModelError, match=message):
        ModelSource(name, revision).file("config.json")


@pytest.mark.parametrize("config_is_cached", [False, True])
def test_no_network(hub, config_is_cached):
    if config_is_cached:
        ModelSource(MODEL).file("config.json")
    hub.stop()
    with pytest.raises(ModelError, match=r"(?s)Cannot list.*Check the network"):
        ModelSource(MODEL).weight_files()


@hugging_face_only
def test_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE is set"):
        ModelSource(MODEL).file("config.json")
    assert hub.requests == []


@modelscope_only
@pytest.mark.parametrize(
    ("value", "chosen"), [("1", True), ("true", True), ('"True"', True), ("0", False), ("", False)]
)
def test_spellings_of_the_modelscope_switch(hub, monkeypatch, value, chosen):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", value)
    ModelSource(MODEL).filenames()
    assert hub.requests[-1].startswith("/api/v1/") == chosen


@modelscope_only
def test_only_a_download_needs_the_modelscope_package(hub, tmp_path, monkeypatch):
    for module in ("modelscope.hub.api", "modelscope.hub.snapshot_download"):
        monkeypatch.setitem(sys.modules, module, None)
    assert ModelSource(tmp_path).filenames() == []
    with pytest.raises(ModelError, match="pip install modelscope"):
        ModelSource(MODEL).file("config.json")


@modelscope_only
@pytest.mark.parametrize("removed", [INDEX, SHARDS[1]])
def test_a_file_removed_from_the_hub_under_a_partial_cache(hub, removed):
    ModelSource(MODEL).file("config.json")
    hub.publish({name: text for name, text in FILES.items() if name != removed})
    with pytest.raises(ModelError, match=f"no {removed}"):
        ModelSource(MODEL).weight_files()


@modelscope_only
def test_an_empty_listing_means_no_such_model(hub):
    hub.publish({})
    with pytest.raises(ModelError, match="neither a folder nor a model"):
        ModelSource(MODEL).filenames()


@hugging_face_only
def test_a_mirror_that_names_no_commit(hub):
    hub.commits[""], hub.refs["main"] = {"config.json": b"{}"}, ""
    with pytest.raises(ModelError, match="named no commit"):
        ModelSource(MODEL).filenames()
