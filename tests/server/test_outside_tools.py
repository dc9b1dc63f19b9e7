"""Other people's tools against the server. They come from requirements-heavy.txt."""

import json
import os
import subprocess
import sys

import pytest

from jumar.loading.hub import ModelSource
from jumar.loading.tokenizer import load_tokenizer
from tests.support.checkpoints import SMOLLM
from tests.support.server import Server

pytestmark = pytest.mark.heavy

QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a small fish"], 0),
    ("Two plus two equals", ["nine", "four", "twenty-two"], 1),
    ("Water freezes into", ["steam", "sand", "ice"], 2),
    ("In French, a summer is un", ["été", "hiver", "œuf"], 0),
    ("The Chinese word for mountain is", ["水", "山", "🙂"], 1),
    ("A climber ascends a fixed rope with a", ["jumar", "spoon", "rope"], 0),
    ("The opposite of hot is", ["warm", "cold", "hot"], 1),
    ("Monday, Tuesday,", ["Sunday", "Friday", "Wednesday"], 2),
]


def run_tool(folder, module, *arguments):
    # Nothing may be fetched or reported: the task is local, and the model is a folder by now.
    quiet = {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
        "NO_PROXY": "127.0.0.1",
    }
    result = subprocess.run(
        [sys.executable, "-m", module, *map(str, arguments)],
        cwd=folder,
        env=os.environ | quiet | {"HF_DATASETS_CACHE": str(folder / "datasets")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout


def write_task(folder):
    rows = [
        {"question": question, "choices": choices, "answer": answer}
        for question, choices, answer in QUESTIONS
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {
        "task": "small",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (folder / "small.yaml").write_text(json.dumps(task))


def evaluate(folder, backend, settings, *flags):
    """The task's scores, then each choice's log-likelihood and whether greedy decoding would give it."""
    output = folder / backend
    task = (
        "--tasks",
        "small",
        "--include_path",
        folder,
        "--batch_size",
        4,
        "--log_samples",
        "--output_path",
        output,
    )
    run_tool(folder, "lm_eval", "--model", backend, "--model_args", settings, *task, *flags)
    results = json.loads(next(output.rglob("results_*.json")).read_text())["results"]["small"]
    samples = map(json.loads, next(output.rglob("samples_*.jsonl")).read_text().splitlines())
    pairs = [pair for sample in samples for pair in sample["filtered_resps"]]
    scores = results["acc,none"], results["acc_norm,none"]
    return scores, [float(likelihood) for likelihood, _ in pairs], [str(greedy) for _, greedy in pairs]


def test_lm_evaluation_harness_scores_as_it_does_with_transformers(tmp_path):
    source = ModelSource(SMOLLM)
    source.weight_files()
    load_tokenizer(source)
    model = source.file("config.json").parent
    write_task(tmp_path)
    scores, likelihoods, greedy = evaluate(
        tmp_path, "hf", f"pretrained={model},dtype=float32", "--device", "cpu"
    )
    with Server(model, "--dtype", "float32") as server:
        settings = f"model={model},base_url={server.url}/v1/completions,tokenizer_backend=huggingface"
        served = evaluate(tmp_path, "local-completions", settings)
    assert len(likelihoods) == 24
    assert set(greedy) == {"True", "False"}
    assert served == (scores, pytest.approx(likelihoods, abs=1e-3), greedy)


def test_schemathesis_finds_no_server_error(tiny_model, tmp_path):
    with Server(tiny_model, "--max-model-len", 256, "--trust-request-chat-template") as server:
        checks = ("--checks", "not_a_server_error,status_code_conformance,response_schema_conformance")
        effort = (
            "--max-examples",
            300,
            "--seed",
            0,
            "--request-timeout",
            120,
            "--suppress-health-check",
            "all",
        )
        run_tool(tmp_path, "schemathesis.cli", "run", f"{server.url}/openapi.json", *checks, *effort)
        assert server.metric("vllm:generation_tokens_total") > 0
        assert server.request("/health").status == 200
        assert "Traceback" not in server.log
