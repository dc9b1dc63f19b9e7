"""Int8 checkpoints: their answers, how they are recognized, and what is refused."""

import json
import random
import shutil

import pytest
import torch

from jumar import LLM, ConfigError, ModelError, SamplingParams
from jumar.layers import Linear, SparseMLP
from jumar.loading.hub import ModelSource
from tests.support.checkpoints import DATA
from tests.support.engine import model_of
from tests.support.modelslim import save_modelslim, share_among
from tests.support.parity import MEAN_ERROR, MEAN_ERROR_IN_FP32, generate, mean_error

pytestmark = pytest.mark.usefixtures("forked_ranks")

W8A8 = DATA / "tiny-qwen3-moe-w8a8"
COMPRESSED = DATA / "llm-compressor"
DESCRIPTION = "quant_model_description.json"

SHORT_PROMPTS = [random.Random(seed).choices(range(256), k=4) for seed in range(16)]
SCORED = SamplingParams(seed=0, max_tokens=2, ignore_eos=True, logprobs=3, prompt_logprobs=3)


def assert_exact_but_for_ties(errors, share=3 / 4):
    """An input within a few fp32 roundings of a tie may round to the next level, which moves that prompt's
    logprobs by quantization noise. That is one input in 10**5, and a prompt has some thousands."""
    assert sorted(errors)[int(len(errors) * share)] < MEAN_ERROR_IN_FP32
    assert sum(errors) / len(errors) < MEAN_ERROR


def each(tag):
    return {"self_attn": tag, "mlp": tag}


BIASES = {"attention_bias": True, "mlp_bias": True}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "mlp_only_layers": [1]}
RECIPE = {"self_attn": "W8A8", "mlp": "W8A8_DYNAMIC"}
MODELSLIM = {
    "v1 static": ("llama", "v1", each("W8A8"), BIASES),
    "v1 int64 scales": ("qwen2", "v1 fp16", each("W8A8") | {"lm_head": "W8A8"}, {"vocab_size": 277}),
    "v1 dynamic": ("llama", "v1", each("W8A8_DYNAMIC") | {"lm_head": "W8A8_DYNAMIC"}, BIASES),
    "v1 mix": ("llama", "v1", each("W8A8_MIX"), BIASES),
    "v1 weights": ("llama", "v1", each("W8A16"), BIASES),
    # Of two ranks, the second starts in the middle of a group of down_proj.
    "v0 grouped weights": ("qwen3", "v0", each("W8A16"), {"group_size": 32}),
    "v0 by layer": ("qwen3", "v0", {"0.mlp.down": "FLOAT", "layers.0": "W8A8", "o_proj": "W8A16"}, {}),
    "older": ("llama", "older", RECIPE, BIASES),
    "older with a float MLP": ("qwen2", "older", {"self_attn": "W8A8"}, {}),
    "moe": ("qwen3_moe", "v0", RECIPE, MOE),
    "moe static": ("qwen3_moe", "v1 fp16", each("W8A8"), MOE),
    "moe weights": ("qwen3_moe", "v1", each("W8A16"), MOE | {"group_size": 8}),
}


@pytest.mark.parametrize("name", MODELSLIM)
def test_modelslim(tmp_path, name):
    model_type, writer, tags, changes = MODELSLIM[name]
    oracle = save_modelslim(tmp_path, model_type, writer, tags, **changes)
    for ranks, whole_experts in [(1, False), (2, False), (2, True)][: 2 + ("moe" in name)]:
        share_among(oracle, ranks, whole_experts)
        options = {"tensor_parallel_size": ranks, "enable_expert_parallel": whole_experts}
        outputs = generate(tmp_path, SHORT_PROMPTS, SCORED, **options)
        assert_exact_but_for_ties([mean_error(oracle, [output]) for output in outputs])


# Dividing by 127.5 puts each row's largest input on a tie. About one row in ten then rounds the other way, and
# so do most prompts, even of one token.
@pytest.mark.parametrize(
    ("name", "ranks", "exact_share"),
    [("dynamic", 1, 1 / 10), ("static", 1, 3 / 4), ("static", 2, 3 / 4), ("static-by-tensor", 2, 3 / 4)],
)
def test_what_llm_compressor_wrote(name, ranks, exact_share):
    cases = [json.loads(line) for line in (COMPRESSED / name / "expected.jsonl").read_text().splitlines()]
    prompts, params = [case["prompt_token_ids"] for case in cases], SamplingParams(max_tokens=1, logprobs=10)
    outputs = generate(
        COMPRESSED / name, prompts, params, skip_tokenizer_init=True, tensor_parallel_size=ranks
    )
    tables = [output.outputs[0].logprobs[0] for output in outputs]
    errors = [
        sum(abs(table[int(token)].logprob - value) for token, value in case["logprobs"].items()) / 3
        for case, table in zip(cases, tables, strict=True)
    ]
    assert_exact_but_for_ties(errors, exact_share)


def matrices(llm):
    model, found = model_of(llm), {}
    for name, module in model.named_modules():
        if isinstance(module, Linear):
            found[name] = module.weight
        elif isinstance(module, SparseMLP):
            found |= {f"{name}.{half}": getattr(module.experts.weight, half) for half in ("gate_up", "down")}
    return found


def test_int8_weights_stay_int8_and_random_ones_follow_the_same_recipe():
    def storage(llm):
        return {name: (m.data.dtype, m[1:3], type(m.scaling)) for name, m in matrices(llm).items()}

    with (
        LLM(W8A8) as real,
        LLM(DATA / "tiny-qwen3-moe", load_format="dummy", quantization="ascend") as made_up,
    ):
        floats = [name for name, matrix in matrices(real).items() if matrix.data.dtype != torch.int8]
        assert floats == ["model.layers.0.mlp.gate", "model.layers.1.mlp.gate", "lm_head"]
        assert storage(made_up) == storage(real)


class Fetched(Exception):
    pass


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts an engine on a checkpoint with one edited file, up to the point where it asks for its weights."""

    def weight_files(source):
        raise Fetched

    def start(model, filename="config.json", edit=dict, **options):
        shutil.copytree(model, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
        content = json.loads((model / filename).read_text())
        edit(content)
        (tmp_path / filename).write_text(json.dumps(content))
        LLM(tmp_path, skip_tokenizer_init=True, **options)

    monkeypatch.setattr(ModelSource, "weight_files", weight_files)
    return start


@pytest.mark.parametrize(
    ("model", "format"), [(W8A8, "ascend"), (COMPRESSED / "static", "compressed-tensors")]
)
def test_the_option_can_only_agree_with_the_checkpoint(start, model, format):
    with pytest.raises(Fetched):
        start(model, quantization=format)
    with pytest.raises(ConfigError, match=f"is in the {format} format"):
        start(model, quantization="compressed-tensors" if format == "ascend" else "ascend")


def test_the_option_does_not_quantize_a_float_checkpoint(start):
    with pytest.raises(ConfigError, match="is not quantized"):
        start(DATA / "tiny-qwen3-moe", quantization="ascend")


LAYER = "model.layers.1.self_attn"


@pytest.mark.parametrize(
    ("key", "tag"),
    [
        *(
            (f"{LAYER}.o_proj.weight", tag)
            for tag in ("W8A8S", "W8A8SC", "W8A8_MXFP8", "W4A16", "W4A4_DYNAMIC")
        ),
        (f"{LAYER}.o_proj.weight", "w8a8"),
        (f"{LAYER}.o_proj.weight", None),
        (f"{LAYER}.o_proj.weight", 8),
        (f"{LAYER}.k_proj.kv_cache_scale", "C8"),
        (f"{LAYER}.fa_q.scale", "FAQuant"),
        ("kv_cache_type", "C8"),
        ("kv_quant_type", "C8"),
        ("fa_quant_type", "FAQuant"),
    ],
)
def test_other_modelslim_schemes_are_refused_by_name(start, key, tag):
    with pytest.raises(ModelError, match=f"quantized with .*{tag}"):
        start(W8A8, DESCRIPTION, lambda description: description.update({key: tag}))


@pytest.mark.parametrize("layer", [f"{LAYER}.k_proj", "model.layers.1.mlp.experts.7.down_proj"])
def test_layers_that_run_as_one_must_share_a_scheme(start, layer):
    with pytest.raises(ModelError, match=f"{layer} is W8A16"):
        start(W8A8, DESCRIPTION, lambda description: description.update({f"{layer}.weight": "W8A16"}))


@pytest.mark.parametrize(
    ("where", "changes", "named"),
    [
        ("config", {"quant_method": "quark"}, "quark"),
        ("config", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("config", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("config", {"config_groups": None}, "malformed"),
        ("config", {"ignore": ["re:("]}, "malformed"),
        ("group", {"format": "marlin-24"}, "marlin-24"),
        ("group", {"targets": ["Embedding"]}, "quantized embeddings"),
        ("group", {"output_activations": {"num_bits": 8}}, "output_activations"),
        ("weights", {"num_bits": 4}, "int4 weights"),
        ("weights", {"type": "float"}, "float8 weights"),
        ("weights", {"strategy": "group"}, "weights by group"),
        ("weights", {"symmetric": False}, "asymmetric int8 weights"),
        ("input_activations", {"num_bits": 4}, "int4 activations"),
        ("input_activations", {"dynamic": True}, "dynamic asymmetric activations by tensor"),
        ("input_activations", {"dynamic": True, "strategy": "token"}, "asymmetric activations by token"),
    ],
)
def test_other_schemes_in_config_json_are_refused_by_name(start, where, changes, named):
    def edit(hf):
        config = hf["quantization_config"]
        group = config["config_groups"]["group_0"]
        ({"config": config, "group": group} | group)[where].update(changes)

    with pytest.raises(ModelError, match=named):
        start(COMPRESSED / "static", edit=edit)


def test_a_config_that_names_a_missing_description(start):
    with pytest.raises(ModelError, match=f"has no {DESCRIPTION}"):
        start(DATA / "tiny-qwen3-moe", edit=lambda hf: hf.update(quantize="w8a8_dynamic"))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("mlp.up_proj.weight_offset", torch.ones(96, 1), "weight_offset is not zero"),
        ("mlp.up_proj.weight_scale", torch.ones(95, 1), "the layer has 96 rows"),
        ("mlp.up_proj.weight_scale", torch.ones(96, 2), "several values a row"),
        ("self_attn.k_proj.input_scale", torch.ones(1), "quantize it differently"),
        ("self_attn.k_proj.input_offset", torch.ones(1), "quantize it differently"),
        ("self_attn.o_proj.input_scale", torch.zeros(1), "one usable number"),
        ("self_attn.o_proj.input_offset", torch.zeros(2), "one usable number"),
        ("self_attn.o_proj.quant_bias", None, "lacks the tensor"),
        (
            "self_attn.k_proj.weight",
            torch.zeros(32, 64),
            "k_proj.weight' is stored as F32, but is described as int8",
        ),
    ],
)
def test_tensors_that_contradict_their_scheme(tmp_path, name, values, message):
    def edit(tensors, description):
        del tensors[f"model.layers.1.{name}"]
        tensors.update({} if values is None else {f"model.layers.1.{name}": values})

    save_modelslim(tmp_path, "qwen3", "v1", RECIPE, edit=edit)
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path)


def test_a_smoothed_norm_that_feeds_both_kinds_of_layer(tmp_path):
    save_modelslim(tmp_path, "qwen3_moe", "older", RECIPE, **MOE)
    with pytest.raises(
        ModelError, match=r"layers\.0\.post_attention_layernorm has one weight for float layers"
    ):
        LLM(tmp_path)


def test_int8_weights_without_their_description(tmp_path):
    shutil.copytree(W8A8, tmp_path / "model", ignore=shutil.ignore_patterns(DESCRIPTION))
    with pytest.raises(ModelError, match="copy the description"):
        LLM(tmp_path / "model")
