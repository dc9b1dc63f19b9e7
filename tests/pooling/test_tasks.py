"""Each task against transformers."""

import json
import shutil

import pytest
import torch

from jumar import (
    LLM,
    ConfigError,
    EmbeddingRequestOutput,
    ModelError,
    PoolerConfig,
    PoolingParams,
    RequestError,
)
from jumar.cli.main import main
from tests.support.checkpoints import save_tiny
from tests.support.pooling import (
    PAD,
    PROMPTS,
    QUICK,
    assert_all_near,
    assert_near,
    change_json,
    hidden_states,
    pooled,
    save_as,
    save_reward_model,
    scores,
    unit,
    write_json,
)


def test_a_backbone_embeds_its_last_token_under_verified_graphs(embedder, backbone):
    outputs = embedder.embed(PROMPTS, use_tqdm=False)
    assert_all_near(
        [o.outputs.embedding for o in outputs], [unit(hidden_states(backbone, p)[-1]) for p in PROMPTS]
    )
    assert isinstance(outputs[0], EmbeddingRequestOutput) and outputs[0].outputs.hidden_size == 64
    assert [output.prompt_token_ids for output in outputs] == PROMPTS
    embedder.embed("Short enough for a graph")
    report = embedder.graph_report()
    assert report["mode"] == "FULL" and report["verified"] and report["steps"]["replayed"]


def test_each_request_has_its_own_dimensions_and_normalization(embedder, backbone):
    last = hidden_states(backbone, PROMPTS[2])[-1]
    params = [
        PoolingParams(dimensions=8),
        PoolingParams(normalize=False),
        PoolingParams(use_activation=False),
    ]
    assert_all_near(pooled(embedder, [PROMPTS[2]] * 3, params), [unit(last[:8]), last, last])


def test_an_embedder_can_give_a_vector_for_each_token(embedder, backbone):
    expected = [unit(hidden_states(backbone, prompt)) for prompt in PROMPTS]
    assert_all_near(pooled(embedder, pooling_task="token_embed"), expected)


def weighted_mean(states):
    weights = torch.arange(1.0, len(states) + 1)
    return weights @ states / weights.sum()


@pytest.mark.parametrize(
    ("method", "reduce"),
    [
        ("mean", lambda states: states.mean(0)),
        ("CLS", lambda states: states[0]),
        ("MAX", lambda states: states.amax(0)),
        ("WEIGHTED_MEAN", weighted_mean),
    ],
)
def test_a_language_model_pools_as_it_is_told(tiny_model, method, reduce):
    config = PoolerConfig(pooling_type=method, normalize=False)
    with LLM(tiny_model, runner="pooling", pooler_config=config, max_num_batched_tokens=50, **QUICK) as llm:
        assert_all_near(pooled(llm), [reduce(hidden_states(tiny_model, prompt)) for prompt in PROMPTS])


def test_sentence_transformers_modules_decide(sentence_model, backbone):
    folder, modules = sentence_model
    with LLM(folder, hf_overrides={"architectures": ["Qwen3ForCausalLM"]}, **QUICK) as llm:
        assert_all_near(pooled(llm), [modules(hidden_states(backbone, prompt)) for prompt in PROMPTS])


def test_a_model_that_was_trained_on_messages_gets_its_texts_as_messages(sentence_model, tmp_path):
    shutil.copytree(sentence_model[0], tmp_path, dirs_exist_ok=True)
    write_json(tmp_path, {"sentence_bert_config.json": {"modality_config": {"text": {}, "message": {}}}})
    with LLM(tmp_path, **QUICK) as llm:
        tokens = llm.get_tokenizer().apply_chat_template([{"role": "user", "content": "Hi"}])
        assert [output.prompt_token_ids for output in llm.embed(["Hi", tokens])] == [tokens, tokens]
        assert llm.embed("Hi there", truncate_prompt_tokens=len(tokens))[0].prompt_token_ids == tokens


def test_a_classifier_reads_the_last_token_that_is_no_padding(classifier):
    prompts = [*PROMPTS, [5, PAD, 6, PAD, PAD], [PAD, PAD]]
    expected = [scores(classifier, prompt) for prompt in prompts]
    with LLM(classifier, **QUICK) as llm:
        outputs = [output.outputs for output in llm.classify(prompts)]
        assert_all_near([output.probs for output in outputs], [row.softmax(-1) for row in expected])
        assert outputs[0].num_classes == 3
        assert_all_near(pooled(llm, prompts, PoolingParams(use_activation=False)), expected)


def test_a_lone_score_becomes_its_sigmoid(tmp_path):
    body = save_tiny(tmp_path / "body", "llama", tie_word_embeddings=True)
    folder = save_as(body, tmp_path / "head", "ForSequenceClassification", num_labels=1)
    with LLM(folder, **QUICK) as llm:
        assert_all_near(pooled(llm), [scores(folder, prompt).sigmoid() for prompt in PROMPTS])


def rewards(folder, prompts=PROMPTS, **options):
    with LLM(folder, max_num_batched_tokens=40, **QUICK, **options) as llm:
        return [output.outputs.data for output in llm.reward(prompts, use_tqdm=False)]


def test_rewards_are_hidden_states_where_there_is_no_head(tiny_model):
    assert_all_near(rewards(tiny_model, task="reward"), [hidden_states(tiny_model, p) for p in PROMPTS])


def test_rewards_go_through_a_classification_head(classifier, tiny_model, tmp_path):
    got = rewards(classifier, convert="reward")
    assert [len(values) for values in got] == list(map(len, PROMPTS))
    assert_all_near([values[-1] for values in got], [scores(classifier, prompt) for prompt in PROMPTS])
    folder = save_as(tiny_model, tmp_path, "ForTokenClassification")
    assert_all_near(rewards(folder), [scores(folder, prompt, "ForTokenClassification") for prompt in PROMPTS])


def test_qwens_reward_models(tmp_path):
    body = save_tiny(tmp_path / "body", "qwen2")
    head = save_reward_model(body, tmp_path / "outcome", "Qwen2ForRewardModel", 1)
    assert_all_near(rewards(tmp_path / "outcome"), [head(hidden_states(body, prompt)) for prompt in PROMPTS])

    head = save_reward_model(body, tmp_path / "process", "Qwen2ForProcessRewardModel", 2)
    tag, prompts = 251, [[3], [*PROMPTS[3], 251, 4, 251], [251], [9, 9]]
    expected = [head(hidden_states(body, p))[torch.tensor(p) == tag].softmax(-1) for p in prompts]
    with LLM(
        tmp_path / "process", pooler_config={"step_tag_id": tag}, max_num_batched_tokens=40, **QUICK
    ) as llm:
        assert_all_near(pooled(llm, prompts), expected)
        assert pooled(llm, [3])[0].shape == (0, 2)
        (swapped,) = pooled(llm, prompts[1], PoolingParams(returned_token_ids=[1, 0]))
        assert_near(swapped, expected[1].flip(1))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
        ("granitemoe", {"num_local_experts": 4, "num_experts_per_tok": 2, "embedding_multiplier": 3.0}),
    ],
)
def test_backbones_with_experts(tmp_path, kind, settings):
    folder = save_as(save_tiny(tmp_path / "whole", kind, **settings), tmp_path / "body", "")
    with LLM(folder, **QUICK) as llm:
        assert_all_near(pooled(llm), [unit(hidden_states(folder, prompt)[-1]) for prompt in PROMPTS])


def test_truncation_keeps_the_start_and_the_closing_token_as_transformers_does(backbone, tmp_path):
    from tokenizers import Tokenizer, processors

    shutil.copytree(backbone, tmp_path, dirs_exist_ok=True)
    tokenizer = Tokenizer.from_file(str(backbone / "tokenizer.json"))
    marks = [("<s>", 256), ("</s>", 258)]
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=marks)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    text = "A text that is far too long. " * 1000
    with LLM(tmp_path, max_model_len=40, **QUICK) as llm:
        for limit, length in ((-1, 40), (9, 9)):
            tokenizer.enable_truncation(length)
            prompts = [text, {"prompt": text}, "Hi", PROMPTS[0], {"prompt_token_ids": PROMPTS[0]}]
            expected = [*(tokenizer.encode(t).ids for t in (text, text, "Hi")), *[PROMPTS[0][:length]] * 2]
            outputs = llm.embed(prompts, truncate_prompt_tokens=limit, use_tqdm=False)
            assert [output.prompt_token_ids for output in outputs] == expected
        tokenizer.enable_truncation(9, direction="left")
        (output,) = llm.embed(
            text, pooling_params=PoolingParams(truncate_prompt_tokens=9, truncation_side="left")
        )
        assert output.prompt_token_ids == tokenizer.encode(text).ids
        with pytest.raises(RequestError, match="truncate_prompt_tokens to -1"):
            llm.embed(text)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate("a"), "needs the task generate.*use embed"),
        (lambda llm: llm.chat([{"role": "user", "content": "a"}]), "needs the task generate"),
        (lambda llm: llm.classify("a"), "task=classify"),
        (lambda llm: llm.reward("a"), "task=reward"),
        (lambda llm: llm.encode("a", pooling_task="score"), "must be one of embed"),
        (lambda llm: llm.embed(["a", ""], truncate_prompt_tokens=4), "request 1: the prompt is empty"),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=257), "at most max_model_len"),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=0), "-1 or at least 1"),
        (lambda llm: llm.encode("a", PoolingParams(dimensions=65)), "at most 64"),
        (lambda llm: llm.encode("a", PoolingParams(softmax=True)), "takes normalize"),
        (lambda llm: llm.encode("a", PoolingParams(step_tag_id=1)), "a value per token"),
        (
            lambda llm: llm.encode("a", PoolingParams(returned_token_ids=[64]), pooling_task="token_embed"),
            "0 to 63",
        ),
        (lambda llm: llm.encode("a", {"dimensions": 2}), "expected PoolingParams"),
        (lambda llm: llm.encode(["a", "b"], [PoolingParams()]), "1 pooling_params for 2"),
    ],
)
def test_a_wrong_call_says_what_would_do(embedder, call, message):
    with pytest.raises(RequestError, match=message):
        call(embedder)


def test_the_config_or_the_parameters_may_name_the_task(embedder, backbone):
    (rows,) = embedder.encode("Hello", pooling_task="token_embed")
    assert embedder.encode("Hello", PoolingParams(task="token_embed"))[0].outputs == rows.outputs
    with pytest.raises(RequestError, match="pooling_params asks for"):
        embedder.embed("Hello", pooling_params=PoolingParams(task="token_embed"))
    with LLM(backbone, pooler_config=PoolerConfig(task="token_embed"), **QUICK) as llm:
        assert llm.encode("Hello")[0].outputs == rows.outputs
    with pytest.raises(ConfigError, match="asks for classify"):
        LLM(backbone, pooler_config={"task": "classify"})


def test_a_generating_model_does_not_pool_and_a_backbone_does_not_generate(tiny_model, backbone):
    with LLM(tiny_model, **QUICK) as llm, pytest.raises(RequestError, match="task=embed"):
        llm.embed("a")
    with pytest.raises(ModelError, match="no head to generate with"):
        LLM(backbone, task="generate")


def test_a_head_that_the_config_promises_must_be_there(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    change_json(tmp_path / "config.json", architectures=["Qwen3ForSequenceClassification"])
    with pytest.raises(ModelError, match=r"lacks the tensor 'score\.weight'"):
        LLM(tmp_path, **QUICK)


def test_check_knows_the_task_and_counts_no_output_head(tiny_model, classifier, capsys):
    def check(*arguments):
        main(["check", *map(str, arguments), "--json", "-O.cudagraph_capture_sizes=[8]"])
        return json.loads(capsys.readouterr().out)

    verdicts = [check(tiny_model), check(tiny_model, "--task", "embed"), check(classifier)]
    assert [verdict["task"] for verdict in verdicts] == ["generate", "embed", "classify"]
    assert all(verdict["graphs"]["verified"] for verdict in verdicts)
    whole, body, with_head = (verdict["weight_bytes"] for verdict in verdicts)
    assert (whole - body, with_head - body) == (272 * 64 * 4, 3 * 64 * 4)
