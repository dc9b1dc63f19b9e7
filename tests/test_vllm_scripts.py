"""What scripts written for vLLM import and pass."""

import importlib
import pickle
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from jumar.lora.request import LoRARequest
from jumar.utils.argparse_utils import FlexibleArgumentParser
from jumar.utils.print_utils import print_embeddings

import jumar
from jumar import LLM, AsyncEngineArgs, ConfigError, EngineArgs, PoolingParams, RequestError, SamplingParams
from jumar.config import CompilationConfig, CompilationMode, CUDAGraphMode, PoolerConfig
from jumar.config.compilation import parse_compilation_config
from jumar.config.options import EngineOptions
from jumar.config.vllm_keywords import CALLS, POOLING, SAMPLING, STRUCTURED
from jumar.vllm_paths import PATHS
from tests.support.cli import modules_after

USAGE = (Path(__file__).parents[1] / "docs" / "usage.md").read_text()


@pytest.mark.parametrize("path", PATHS)
def test_each_path_imports_and_is_documented(path):
    module = importlib.import_module(path)
    for name in " ".join(PATHS[path].values()).split():
        assert getattr(module, name) is getattr(jumar, name, getattr(module, name))
    assert f"`{path}`" in USAGE


def test_other_paths_do_not_exist():
    assert jumar.inputs.TokensPrompt is jumar.TokensPrompt and PoolerConfig is jumar.PoolerConfig
    for path in ("jumar.v1.metrics", "jumar.input", "jumar.inputs.data"):
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(path)


def test_importing_stays_cheap():
    loaded = modules_after("import jumar\nfrom jumar.sampling_params import SamplingParams")
    assert not loaded & {"asyncio", "argparse", "numpy", "tokenizers", "tqdm", "typing_extensions"}


def test_keywords_that_ask_for_nothing_are_accepted():
    assert SamplingParams(best_of=1, logits_processors=[], use_beam_search=False) == SamplingParams()
    assert SamplingParams(n=3, best_of=3, extra_args=None, skip_clone=True) == SamplingParams(n=3)
    assert PoolingParams(requires_token_ids=False) == PoolingParams()
    assert jumar.StructuredOutputsParams("{}", structural_tag=None).json == "{}"
    defaults = {"offload_group_size": 0, "return_sampling_mask": False, "spec_model": None, "hf_token": None}
    assert EngineOptions.from_keywords({"model": "m", **defaults}) == EngineOptions("m")


@pytest.mark.parametrize(
    ("name", "value"),
    [("best_of", 2), ("logits_processors", [max]), ("thinking_token_budget", 0), ("output_kind", "DELTA")],
)
def test_those_that_ask_for_something_are_refused_by_name(name, value):
    with pytest.raises(RequestError, match=name):
        SamplingParams(**{name: value})


def test_every_such_keyword_is_documented():
    assert [name for name in (*SAMPLING, *POOLING, *STRUCTURED, *CALLS) if f"`{name}`" not in USAGE] == []


def test_engine_args_are_a_dataclass_of_the_options():
    args = replace(AsyncEngineArgs("m", swap_space=4, hf_token="secret"), max_model_len="1k")
    assert pickle.loads(pickle.dumps(args)) == args and "secret" not in repr(args)
    args.hf_token, args.seed = None, 3
    assert EngineOptions.from_keywords(asdict(args)) == EngineOptions("m", max_model_len=1000, seed=3)
    with pytest.raises(TypeError, match="max_model_length"):
        EngineArgs(max_model_length=5)
    with pytest.raises(ConfigError, match="enable_prompt_adapter"):
        LLM.from_engine_args(EngineArgs("m", enable_prompt_adapter=True))


def test_a_scripts_parser_gets_the_engines_flags():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model="m")
    assert EngineOptions.from_keywords(vars(parser.parse_args([]))) == EngineOptions("m")
    assert "--max-model-len" in parser.format_help()
    parser.add_argument("--port", "--my_port", type=int)
    words = '-tp 2 --max_model_len=2k --no-enable_prefix_caching --revision 1 --hf-overrides {"a_b":1} --my_port 80'
    assert EngineArgs.from_cli_args(parser.parse_args(words.split())) == EngineArgs(
        "m",
        tensor_parallel_size=2,
        max_model_len="2k",
        enable_prefix_caching=False,
        revision="1",
        hf_overrides={"a_b": 1},
    )


def test_a_compilation_config_means_what_its_dict_does():
    config = CompilationConfig(mode=CompilationMode.VLLM_COMPILE, cudagraph_mode=CUDAGraphMode.PIECEWISE)
    assert parse_compilation_config(config) == parse_compilation_config({"cudagraph_mode": "PIECEWISE"})
    assert parse_compilation_config(CompilationConfig(mode=CompilationMode.NONE)).mode is CUDAGraphMode.NONE


def test_a_long_embedding_is_printed_in_brief(capsys):
    print_embeddings([0.5, 1, 2, 3, 4])
    assert capsys.readouterr().out == "Embeddings: [0.5, 1, 2, 3, ...] (size=5)\n"


def test_calls_take_vllms_keywords(tiny_model):
    chat = [{"role": "user", "content": "Hi"}]
    with LLM.from_engine_args(EngineArgs(tiny_model, enforce_eager=True)) as llm:
        llm.get_tokenizer().chat_template = "{{ messages[0].content }}!"
        (output,) = llm.chat(chat, priority=[1], chat_template_content_format="auto", tokenization_kwargs={})
        assert output.prompt == "Hi!"
        assert llm.reset_prefix_cache(reset_running_requests=False)
        with pytest.raises(RequestError, match="enable_lora=True"):
            llm.generate("a", lora_request=LoRARequest("sql", 1, "folder"))
        with pytest.raises(RequestError, match="tokenization_kwargs"):
            llm.generate("a", tokenization_kwargs={"add_special_tokens": False})
        with pytest.raises(TypeError, match="sampling_param"):
            llm.generate("a", sampling_param=None)
