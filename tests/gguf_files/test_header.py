"""Damaged files, and the finding of a model's files in a folder."""

import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
import torch

from jumar.config.options import EngineOptions
from jumar.errors import ConfigError, JumarError, ModelError
from jumar.executor.spec import make_spec
from jumar.executor.startup import load_chosen_config
from jumar.loading.gguf.header import Array, _read_header, parse_header, read_header
from jumar.loading.hub import ModelSource
from jumar.loading.model_config import load_model_config
from jumar.loading.model_loader import open_checkpoint
from jumar.loading.tokenizer import load_tokenizer, read_chat_templates
from jumar.ops.group import Group
from jumar.ops.operators import Operators
from tests.support import deepseek
from tests.support.checkpoints import save_tiny
from tests.support.gguf_files import FUZZ_ROUNDS, write
from tests.support.parallel import GRANITE_TINY
from tests.support.parity import LLAMA3, load_oracle

EXTREMES = [0, 1, 2, 3, 9, 31, 255, 2**16, 2**20, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]


@pytest.fixture(scope="module")
def whole(tmp_path_factory, tiny_model, tiny_oracle):
    return write(tmp_path_factory.mktemp("header") / "m.gguf", tiny_oracle, "Q4_0", tokenizer=tiny_model)


def parse(data, size=None):
    return parse_header((data[i : i + 1000] for i in range(0, len(data), 1000)), size or len(data), "f")


def test_it_reads_what_the_gguf_package_does(whole):
    ours, theirs = read_header(whole), gguf.GGUFReader(whole)
    settings = {
        key: value.items() if isinstance(value, Array) else value for key, value in ours.settings.items()
    }
    assert settings == {key: field.contents() for key, field in theirs.fields.items() if key[:4] != "GGUF"}
    assert {name: (t.type.name, t.shape, t.start, t.end - t.start) for name, t in ours.tensors.items()} == {
        t.name: (t.tensor_type.name, tuple(t.shape[::-1]), t.data_offset, t.n_bytes) for t in theirs.tensors
    }


def test_every_truncation_is_refused(whole):
    data = whole.read_bytes()
    for length in [*range(4, 100), *range(100, gguf.GGUFReader(whole).data_offset, 37), len(data) - 1]:
        with pytest.raises(ModelError, match=r"truncated.*download or convert it again"):
            parse(data[:length])
    with pytest.raises(ModelError, match="truncated"):  # a download that ends early
        parse(data[:500], len(data))


def start(tensors=0, settings=1, version=3):
    return struct.pack("<4sIQQ", b"GGUF", version, tensors, settings)


def entry(form, *values):
    return struct.pack(f"<Q1s{form}", 1, b"k", *values)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"{}", "not a GGUF one"),
        (start(version=3 << 24), "little-endian files of versions 2 and 3"),
        (start(tensors=2**60), "claims 1152921504606846976 tensors"),
        (start(settings=2**20), "claims 1048576 settings"),
        (start() + entry("IQ", 8, 2**36), "header would reach"),
        (start() + entry("IIQ", 9, 8, 2**33), "claims 8589934592 items"),
        (start() + entry("IIQQ", 9, 8, 2, 2**64 - 1), "header would reach"),
        (start() + entry("IIQ", 9, 9, 1), "a value of type 9"),
        (start(settings=2) + entry("IB", 0, 1) * 2, "two entries of one name"),
        (start() + struct.pack("<Q17sII", 17, b"general.alignment", 4, 0), "alignment of 0"),
        (start(1, 0) + entry("I", 2**31), "axes of a tensor"),
        (start(1, 0) + entry("IQIQ", 1, 33, 2, 0), r"Q4_0 tensor 'k' the shape \(33,\)"),
        (start(1, 0) + entry("IQQIQ", 2, 2**63, 2**63, 0, 0), "is truncated: it has"),
        (start(1, 0) + entry("IQIQ", 1, 32, 0, 64), "sizes and offsets disagree"),
        (start(1, 0) + entry("IQIQ", 1, 256, 16, 0), "stores 'k' as IQ2_XXS, which Jumar does not run"),
        (start(1, 0) + entry("IQIQ", 1, 256, 137, 0), "the unknown type 137"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_absurd_headers_are_refused_before_anything_is_made(data, message):
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=message):
            parse(data + bytes(64), size=2**40)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def start_without_running(path):
    """All that a start-up does with a file, up to the loaded model."""
    source = ModelSource(path)
    model = load_model_config(source)
    load_tokenizer(source).encode("Hello, wörld 12<|im_end|>")
    read_chat_templates(source)
    spec = make_spec(EngineOptions(model=str(path), device="cpu"), model)
    built = spec.build(Operators(torch.device("cpu")), torch.float32, Group())
    sizes = [
        layer.weight_bytes(name) for name, layer in built.named_modules() if hasattr(layer, "weight_bytes")
    ]
    if sum(sizes) < 2**26:  # or else the memory plan's to refuse
        built.load_checkpoint(open_checkpoint(source.weight_files()))


@pytest.mark.parametrize(
    ("model_type", "changes", "kind"),
    [
        ("llama", {"rope_parameters": LLAMA3}, "Q4_1"),
        ("granitemoe", GRANITE_TINY, "MXFP4"),
        ("deepseek_v3", deepseek.V3, "F16"),
    ],
    ids=["llama", "granite", "deepseek"],
)
def test_fuzzed_headers_load_or_get_one_clear_error(tmp_path, model_type, changes, kind):
    oracle = load_oracle(save_tiny(tmp_path, model_type, **changes))
    path = write(tmp_path / "m.gguf", oracle, kind, tokenizer=tmp_path)
    start_without_running(path)
    reader, generator, refused = gguf.GGUFReader(path), random.Random(0), 0
    header = path.read_bytes()[: reader.data_offset]
    # Where each number, length and name starts, but for most of the vocabulary's.
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]
    by_field = [(f.offset + np.cumsum([0, *(part.nbytes for part in f.parts[:-1])]))[:12] for f in fields]
    values = [places[-1:] for places in by_field[: len(reader.fields)]]
    for _ in range(FUZZ_ROUNDS):
        data = bytearray(header)
        for _ in range(generator.choice([1, 1, 2, 4])):
            places = generator.choice(
                [range(len(header)), generator.choice(by_field), *generator.sample(values, 2)]
            )
            place, width = generator.choice(places), generator.choice([1, 4, 4, 8])
            value = generator.choice([generator.choice(EXTREMES), generator.getrandbits(64), data[place] + 1])
            data[place : place + width] = value.to_bytes(8, "little")[:width]
        with path.open("r+b") as file:
            file.write(data[: len(header)])
        _read_header.cache_clear()
        try:
            start_without_running(path)
        except JumarError as error:
            assert len(str(error)) < 1000
            refused += 1
    assert FUZZ_ROUNDS / 2 < refused < FUZZ_ROUNDS


def test_split_files(tmp_path, tiny_oracle):
    first = write(tmp_path / "m.gguf", tiny_oracle, parts=10)
    parts = sorted(tmp_path.iterdir())
    (tmp_path / "mmproj-F16.gguf").touch()
    assert len(parts) == 3
    for name in (first, parts[2], tmp_path):
        assert ModelSource(name).weight_files() == parts
    parts[1].rename(tmp_path / "renamed.gguf")
    with pytest.raises(ModelError, match=f"split into 3 files, but {parts[1].name} is missing"):
        load_model_config(ModelSource(first))
    with pytest.raises(ModelError, match="is part 1 of 3"):
        load_model_config(ModelSource(tmp_path / "renamed.gguf"))
    with pytest.raises(ModelError, match=r"several GGUF models: m-00001-of-00003\.gguf, renamed\.gguf"):
        load_model_config(ModelSource(tmp_path))


def test_a_named_load_format_must_be_the_models(whole, tiny_model):
    def load(path, load_format):
        return load_chosen_config(EngineOptions(model=str(path), load_format=load_format), ModelSource(path))

    for path, own, other in ((whole, "gguf", "safetensors"), (tiny_model, "safetensors", "gguf")):
        assert load(path, own).hf == load(path, "auto").hf
        with pytest.raises(ConfigError, match=f"is a {own} model"):
            load(path, other)
