"""Real models as llama.cpp's quantizer writes them, beside llama.cpp itself. Its programs come from PATH."""

import numpy as np
import pytest

from jumar import LLM, SamplingParams
from jumar.loading.hub import ModelSource
from jumar.loading.tokenizer import load_tokenizer
from tests.support.checkpoints import SMOLLM
from tests.support.gguf_files import llama_cpp, llama_server, load_dequantized, run_llama_cpp, write
from tests.support.parity import load_oracle, logits_of

pytestmark = pytest.mark.heavy

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PRE_TOKENIZERS = {SMOLLM: "smollm", GRANITE: "refact"}
MEAN_ERROR = 0.06
TEXTS = [
    "The history of the printing press begins",
    "def fibonacci(n):\n",
    "Q: A train travels 120 km in 90 minutes. What is its speed?\nA:",
    "Il était une fois, dans un petit village de montagne,",
]
TOKENS, COMPARED = 48, 3


@pytest.fixture(scope="module")
def quantize(tmp_path_factory):
    """Gives a model's file of a type, and transformers' model with that file's weights."""
    llama_cpp("llama-quantize")
    converted = {}

    def quantize(name, kind):
        if name not in converted:
            oracle, tokenizer = load_oracle(name), ModelSource(name).file("tokenizer.json").parent
            path = tmp_path_factory.mktemp("real") / "BF16.gguf"
            converted[name] = write(path, oracle, "BF16", tokenizer, PRE_TOKENIZERS[name]), oracle
        source, oracle = converted[name]
        if not (path := source.with_name(f"{kind}.gguf")).exists():
            run_llama_cpp("llama-quantize", source, path, kind)
        return path, oracle

    return quantize


def mean_errors(path, oracle):
    """Jumar's and llama.cpp's, for the tokens of llama.cpp's own answers, and for the likeliest at each position."""
    prompts = [load_tokenizer(ModelSource(path)).encode(text) for text in TEXTS]
    settings = {"n_predict": TOKENS, "n_probs": COMPARED, "seed": 0, "ignore_eos": True}
    with llama_server(path) as ask:
        answers = [ask("completion", {"prompt": ids, "return_tokens": True} | settings) for ids in prompts]
    texts = [prompt + answer["tokens"] for prompt, answer in zip(prompts, answers, strict=True)]
    with LLM(str(path), max_model_len=512) as llm:
        outputs = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=20), use_tqdm=False)
    sampled, likeliest = [], []
    for prompt, text, answer, output in zip(prompts, texts, answers, outputs, strict=True):
        expected = logits_of(oracle, text).log_softmax(-1)
        positions = iter(range(len(prompt), len(text)))
        for step in answer["completion_probabilities"]:
            # The server reports nothing for a token that ends inside a character.
            position = next(position for position in positions if text[position] == step["id"])
            row, table = expected[position - 1], output.prompt_logprobs[position]
            for measure, entries in ((sampled, [step]), (likeliest, step["top_logprobs"])):
                for entry in entries:
                    both = table[entry["id"]].logprob, entry["logprob"]
                    measure.append([abs(logprob - row[entry["id"]].item()) for logprob in both])
    assert len(sampled) > 0.9 * len(TEXTS) * TOKENS
    return np.mean(sampled, 0), np.mean(likeliest, 0)


# Between them, these mixes have every type. SmolLM2's rows are too short for most blocks of 256.
@pytest.mark.parametrize(
    ("name", "kind"),
    [(SMOLLM, kind) for kind in ("Q4_K_M", "Q5_K_M", "Q4_0", "Q4_1", "IQ4_XS")]
    + [(GRANITE, kind) for kind in ("Q4_K_M", "Q2_K", "MXFP4_MOE")],
)
def test_logprobs_are_no_further_from_transformers_than_llama_cpps(quantize, name, kind):
    path, oracle = quantize(name, kind)
    sampled, (ours, theirs) = mean_errors(path, load_dequantized(oracle, path))
    print(f"{name} {kind}: Jumar {ours:.4f}, llama.cpp {theirs:.4f}; sampled tokens {sampled.round(4)}")
    assert ours <= theirs
    assert sampled[0] < MEAN_ERROR
    assert ours < MEAN_ERROR


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_chat_from_the_file_alone(quantize, name):
    from transformers import AutoTokenizer

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(str(quantize(name, "Q4_K_M")[0]), max_model_len=512) as llm:
        (output,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=100), use_tqdm=False)
    original = AutoTokenizer.from_pretrained(name).apply_chat_template(messages, add_generation_prompt=True)
    assert output.prompt_token_ids == original["input_ids"]
    assert "Paris" in output.outputs[0].text
    assert output.outputs[0].finish_reason == "stop"
