"""Each hub's real client, against a mock server."""

import json
import os
import pickle
import shutil
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError

from jumar import LLM, SamplingParams, StructuredOutputsParams
from jumar.config.options import EngineOptions
from jumar.errors import ModelError
from jumar.loading import huggingface, repository
from jumar.loading.adapters import AdapterFiles
from jumar.loading.hub import ModelSource
from jumar.loading.model_config import load_model_config
from jumar.loading.revisions import on_latest_revisions, resolve_revisions
from jumar.steps import AdapterTarget
from tests.support.checkpoints import index_of, save_tiny, write_folder
from tests.support.cli import verdict
from tests.support.gguf_files import write
from tests.support.mock_hub import GATED_MODEL, LISTING, MODEL, MockHub
from tests.support.parity import load_oracle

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
# Every file keeps its size, as retrained weights do.
NEWER_FILES = FILES | {
    "config.json": FILES["config.json"].replace("8", "9"),
    SHARDS[0]: "newer",
    SHARDS[1]: "latest",
}
OLD, NEW = ["first", "second"], ["newer", "latest"]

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
        # Keeps the client from probing for a cloud region.
        "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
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
    monkeypatch.setattr("modelscope_hub._legacy_api.REPO_TREE_PAGE_RETRY_MAX_DELAY_SECONDS", 0)
    monkeypatch.setattr(huggingface, "_RETRY_SECONDS", (0, 0, 0))
    monkeypatch.setattr(repository, "_DEADLINE_SECONDS", 60)
    yield server
    server.stop()
    # A lookup that missed its deadline must not outlive the settings that keep it on loopback.
    for thread in threading.enumerate():
        if thread.name == "hub-lookup":
            thread.join()


def contents(paths):
    return [path.read_text() for path in paths]


def start(revision=None):
    """What an engine reads."""
    source = ModelSource(MODEL, revision)
    vocab_size = json.loads(source.file("config.json").read_text())["vocab_size"]
    weights = contents(source.weight_files())
    assert (vocab_size, weights) in [(8, OLD), (9, NEW)], "two versions are mixed"
    return weights


def download_with_the_client(*names):
    for name in names:
        if os.environ["VLLM_USE_MODELSCOPE"] == "True":
            from modelscope.hub.file_download import model_file_download

            model_file_download(MODEL, name, revision="master")
        else:
            with suppress(EntryNotFoundError):
                hf_hub_download(MODEL, name)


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


def test_a_cached_model_costs_one_request_and_a_cached_commit_none(hub):
    commit = hub.refs["main"]
    assert start() == start(commit) == OLD
    hub.requests.clear()
    assert start(commit) == OLD and hub.requests == []
    assert start() == OLD and len(hub.requests) == 1


def test_a_partial_cache_resumes(hub):
    ModelSource(MODEL).file("config.json")
    assert start() == OLD


def test_a_moved_branch_is_followed_and_the_commit_logged(hub, caplog):
    old = hub.refs["main"]
    assert start() == OLD and f"is commit {old}" in caplog.text
    new = hub.publish(NEWER_FILES)
    assert start() == NEW and f"is commit {new}, updated from {old}" in caplog.text
    hub.stop()
    assert start() == NEW and "using the cached copy" in caplog.text


@modelscope_only
def test_an_update_downloads_only_what_changed(hub):
    start()
    hub.publish(FILES | {SHARDS[0]: "newer"})
    hub.files_requested.clear()
    assert contents(ModelSource(MODEL).weight_files()) == ["newer", "second"]
    assert hub.files_requested == {SHARDS[0]}


def test_all_files_come_from_one_commit_while_the_branch_moves(hub):
    source = ModelSource(MODEL)
    source.file(SHARDS[0])
    hub.publish(NEWER_FILES)
    assert contents(source.weight_files()) == OLD


@pytest.mark.parametrize("dropped", [False, True])
def test_a_branch_that_moved_under_a_partial_cache(hub, dropped):
    source = ModelSource(MODEL)
    assert source.file("config.json") and source.file(SHARDS[0])
    if dropped:
        hub.refs.clear()
        hub.commits.clear()
    hub.publish(NEWER_FILES)
    assert start() == NEW


def test_an_interrupted_update_leaves_the_old_version_for_an_offline_start(hub):
    start()
    hub.publish(NEWER_FILES)
    hub.faults[SHARDS[1]] = [403] * 9
    with pytest.raises(ModelError, match="denies access"):
        start()
    assert SHARDS[0] in hub.files_requested
    hub.stop()
    assert start() == OLD


def test_an_update_keeps_the_files_that_only_another_start_read(hub):
    hub.publish(FILES | {"tokenizer.json": "old"})
    assert start() == OLD and ModelSource(MODEL).file("tokenizer.json")
    hub.publish(NEWER_FILES | {"tokenizer.json": "new"})
    assert start() == NEW
    hub.stop()
    assert ModelSource(MODEL).file("tokenizer.json").read_text() == "new"


def test_an_update_that_may_not_be_downloaded_leaves_the_cached_version_in_use(hub, caplog):
    start()
    hub.publish(NEWER_FILES)
    hub.faults["config.json"] = [403] * 9
    assert start() == OLD and "denies access" in caplog.text


def test_a_hub_that_hangs_is_not_waited_for(hub, monkeypatch, caplog):
    start()
    hub.publish(NEWER_FILES)
    hub.answering.clear()
    monkeypatch.setattr(repository, "_DEADLINE_SECONDS", 0.05)
    assert start() == OLD and "did not say within" in caplog.text


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("refused", [LISTING, "generation_config.json", ("GET", "generation_config.json")])
def test_a_busy_hub_is_asked_again(hub, refused, status):
    hub.publish(FILES | {"generation_config.json": "stops"})
    download_with_the_client("config.json")
    hub.faults[refused] = [status]
    assert ModelSource(MODEL).file("generation_config.json").read_text() == "stops"
    assert hub.faults[refused] == []


@pytest.mark.parametrize("status", [429, 503])
def test_a_hub_that_stays_busy(hub, status):
    hub.faults[LISTING] = [status] * 99
    with pytest.raises(ModelError, match=rf"busy \(HTTP {status}"):
        start()
    assert 1 < len(hub.requests) < 9


def test_a_file_that_the_hub_may_have_is_not_taken_for_absent(hub):
    hub.publish(FILES | {"generation_config.json": "stops"})
    download_with_the_client("config.json", INDEX, *SHARDS)
    hub.faults[LISTING] = [503] * 99
    with pytest.raises(ModelError, match=r"no generation_config\.json, and only the hub can tell.*503"):
        ModelSource(MODEL).file("generation_config.json")


@hugging_face_only
@pytest.mark.parametrize("whole", [False, True])
def test_what_the_client_knows_to_be_absent_is_absent_offline(hub, whole):
    if whole:
        snapshot_download(MODEL)
    else:
        download_with_the_client("config.json", "generation_config.json")
    hub.stop()
    assert ModelSource(MODEL).file("generation_config.json") is None


@pytest.mark.parametrize("refused", [LISTING, "config.json"])
def test_a_403_is_not_blamed_on_the_network(hub, refused):
    hub.faults[refused] = [403] * 9
    with pytest.raises(ModelError, match=r"denies access.*HTTP 403") as raised:
        start()
    assert "network" not in str(raised.value)


@modelscope_only
def test_a_cache_in_the_older_layout_is_used_only_where_its_hashes_match(hub, tmp_path):
    hub.publish(NEWER_FILES, refs=["v2"])
    write_folder(
        tmp_path / "cache" / "models" / MODEL, {name: FILES[name] for name in ("config.json", SHARDS[0])}
    )
    assert start() == OLD and hub.files_requested == {INDEX, SHARDS[1]}
    assert start("v2") == NEW
    hub.stop()
    assert (start(), start("v2")) == (OLD, NEW)
    with pytest.raises(ModelError, match="Cannot list"):
        start("v1")


@modelscope_only
def test_a_list_of_files_with_no_commits_serves_offline_and_gives_way_to_the_hubs(hub, tmp_path):
    download_with_the_client("config.json", INDEX, *SHARDS)
    record = json.dumps({"sizes": {name: len(data) for name, data in FILES.items()}})
    write_folder(tmp_path / "cache" / "jumar", {"acme%2Ftiny%40master.json": record})
    hub.faults[LISTING] = [503] * 99
    assert ModelSource(MODEL).file("generation_config.json") is None and start() == OLD
    hub.faults.clear()
    hub.publish(NEWER_FILES)
    assert start() == NEW


def test_a_stale_part_that_another_program_downloaded_is_not_mixed_in(hub):
    download_with_the_client("config.json", SHARDS[0])
    hub.publish(NEWER_FILES)
    assert start() == NEW


def test_resolved_options_name_the_same_files_later_and_on_another_host(hub, tmp_path):
    draft = {"model": MODEL, "num_speculative_tokens": 2}
    options = resolve_revisions(EngineOptions(MODEL, tokenizer=MODEL, speculative_config=draft))
    assert len(hub.requests) == 1
    hub.publish(NEWER_FILES)
    assert start() == NEW
    options = replace(pickle.loads(pickle.dumps(options)), seed=1)
    for revision in (options.revision, options.tokenizer_revision, options.speculation.revision):
        for cache in (None, tmp_path / "other host"):
            assert contents(ModelSource(MODEL, revision, cache).weight_files()) == OLD
    hub.stop()
    assert start() == NEW


@pytest.mark.parametrize("moved", [False, True])
def test_start_up_begins_on_the_cache_before_the_hub_answers(hub, moved):
    start()
    if moved:
        hub.publish(NEWER_FILES)
    hub.answering.clear()
    events = []

    @contextmanager
    def begin(options):
        events.append(start(options.revision))
        hub.answering.set()
        yield events[-1]
        events.append("exit")

    with on_latest_revisions(EngineOptions(MODEL), begin) as weights:
        assert weights == (NEW if moved else OLD)
    assert events == ([OLD, "exit", NEW, "exit"] if moved else [OLD, "exit"])


def test_a_cached_version_that_fails_gives_way_to_its_repair(hub):
    @contextmanager
    def begin(options):
        yield load_model_config(ModelSource(MODEL, options.revision))

    hub.publish(FILES | {"config.json": "{}"})
    for _ in range(2):
        with pytest.raises(ModelError, match="config"), on_latest_revisions(EngineOptions(MODEL), begin):
            pass
    hub.publish(NEWER_FILES)
    with on_latest_revisions(EngineOptions(MODEL), begin) as model:
        assert model.vocab_size == 9


@hugging_face_only
def test_an_engine_follows_the_branch_and_asks_once_for_all_its_parts(hub, tmp_path):
    files = {file.name: file.read_bytes() for file in save_tiny(tmp_path / "tiny").iterdir()}
    draft = {"model": MODEL, "num_speculative_tokens": 2}
    choice = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes"]))
    for most_tokens in (3, 5):
        hub.publish(
            files | {"generation_config.json": json.dumps({"max_new_tokens": most_tokens, "top_k": 1})}
        )
        hub.requests.clear()
        with closing(LLM(MODEL, tokenizer=MODEL, speculative_config=draft, max_model_len=64)) as llm:
            hub.publish(NEWER_FILES)
            assert len(llm.generate("Hello")[0].outputs[0].token_ids) == most_tokens
            assert llm.generate("Hello", choice)[0].outputs[0].text == "yes"
        assert sum("/revision/" in request for request in hub.requests) == 1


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
    download_with_the_client("config.json")
    hub.stop()
    source = ModelSource(MODEL)
    assert source.file("config.json").read_text() == FILES["config.json"]
    assert source.file("added_tokens.json") is None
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


@hugging_face_only
def test_offline_mode_uses_the_cache_without_a_warning(hub, monkeypatch, caplog):
    start()
    hub.publish(NEWER_FILES)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert start() == OLD and hub.requests == [] and "WARNING" not in caplog.text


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
    for module in ("modelscope_hub", "modelscope_hub.compat"):
        monkeypatch.setitem(sys.modules, module, None)
    assert ModelSource(tmp_path).filenames() == []
    with pytest.raises(ModelError, match=r"pip install -U .*modelscope"):
        ModelSource(MODEL).file("config.json")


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


GGUF_FILES = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m.f16.gguf", "m-BF16.gguf"]
GGUF_FILES += ["mmproj-F16.gguf", "a-Q5_0.gguf", "b-Q5_0.gguf"]
GGUF_FILES += [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("Q4_K_M", GGUF_FILES[:1]),
        ("UD-Q4_K_M", GGUF_FILES[1:2]),
        ("q4_k_xl", GGUF_FILES[2:3]),
        ("F16", GGUF_FILES[3:4]),
        ("b-Q5_0.gguf", ["b-Q5_0.gguf"]),
        ("Q8_0", GGUF_FILES[-2:]),
    ],
)
def test_a_tag_fetches_only_its_gguf_files(hub, tag, expected):
    hub.publish(FILES | {name: name for name in GGUF_FILES})
    assert contents(ModelSource(f"{MODEL}:{tag}").weight_files()) == expected
    assert hub.files_requested == set(expected)


@hugging_face_only
def test_tags_that_name_no_single_model(hub):
    with pytest.raises(ModelError, match=r"no GGUF file for Q4_0\. Leave out the colon"):
        load_model_config(ModelSource(f"{MODEL}:Q4_0"))
    hub.publish({name: name for name in GGUF_FILES})
    for tag, message in {
        ":Q4_K": "no GGUF file for Q4_K.*m-Q4_K_M.gguf",
        ":Q5_0": r"several GGUF models.*It has a-Q5_0\.gguf, b-Q5_0\.gguf\.",
        "": f"several GGUF models.*as in {MODEL}:Q4_K_M",
    }.items():
        with pytest.raises(ModelError, match=message):
            load_model_config(ModelSource(MODEL + tag))
    assert not hub.files_requested


@pytest.fixture(scope="module")
def split_gguf(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("gguf")
    write(folder / "m-Q8_0.gguf", load_oracle(tiny_model), "Q8_0", tokenizer=tiny_model, parts=15)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_an_engine_starts_from_a_tag_and_again_without_the_hub(hub, split_gguf):
    def answer():
        with LLM(f"{MODEL}:Q8_0", enforce_eager=True) as llm:
            params = SamplingParams(seed=0, structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
            return llm.chat([{"role": "user", "content": "Hi"}], params, use_tqdm=False)[0].outputs[0].text

    hub.publish(FILES | split_gguf | {"m-F16.gguf": "another"})
    first = answer()
    assert first in ("yes", "no")
    assert hub.files_requested == split_gguf.keys()
    hub.faults[LISTING] = [403] * 10
    hub.files_requested.clear()
    assert answer() == first
    assert not hub.files_requested


@hugging_face_only
def test_a_gguf_model_is_checked_before_it_is_downloaded(hub, split_gguf, tmp_path, capsys):
    hub.publish(split_gguf | {"m-Q4_0.gguf": split_gguf[min(split_gguf)][:-100]})
    hub.faults[min(split_gguf)] = [503]
    assert verdict(capsys, f"{MODEL}:Q8_0")["problems"] == []
    with pytest.raises(ModelError, match=f"^The GGUF file m-Q4_0.gguf of {MODEL} is truncated"):
        LLM(f"{MODEL}:Q4_0")
    hub.faults["m-Q4_0.gguf"] = [403]
    with pytest.raises(ModelError, match="denies access"):
        LLM(f"{MODEL}:Q4_0")
    assert not list(tmp_path.rglob("*.gguf"))


def test_an_adapters_settings_are_fetched_before_its_weights(hub):
    from safetensors.numpy import save

    a, b = np.ones((2, 3), np.float32), np.ones((5, 2), np.float32)
    weights = save(
        {"base_model.model.model.up.lora_A.weight": a, "base_model.model.model.up.lora_B.weight": b}
    )
    hub.publish({"adapter_config.json": '{"r": 2, "lora_alpha": 6}', "adapter_model.safetensors": weights})
    files = AdapterFiles(MODEL, max_rank=2)
    assert hub.files_requested == {"adapter_config.json"}
    _, scaled = files.read({"up": AdapterTarget(5, 3, 100)}).factors["up"]
    assert (scaled == 3 * b).all()
