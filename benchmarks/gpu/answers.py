"""Answers against transformers in fp32: from sound graphs, around a hazard, and after a capture has failed."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from gpu import planted
from gpu.report import Row
from gpu.workload import Workload
from jumar import LLM, JumarError, ModelRegistry, RequestOutput, SamplingParams

_ALLOWANCE = 2
"""Times the error that transformers itself makes in bf16."""
_BEST = 5
_FEW_SIZES = {"compilation_config": {"cudagraph_capture_sizes": [4, 16]}}


def random_model(workload: Workload, folder: Path) -> nn.Module:
    """In bf16. Its logits spread over several units, so that a wrong step shows in the logprobs."""
    torch.manual_seed(0)
    with torch.device("cuda" if workload.device == "cuda" else "cpu"), torch.no_grad():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(0, 1.2 * parameter.shape[-1] ** -0.5)
            elif name.endswith("A_log"):  # a delta rule's heads remember from a few tokens to hundreds
                parameter.uniform_(-6, -1)
            else:  # a norm that multiplies by 1 + w starts at zero
                parameter.normal_(int(parameter.any()), 0.1)
    return model.eval()


class _Checkpoint:
    def __init__(self, workload: Workload, folder: Path) -> None:
        self._workload, self._folder = workload, folder
        self._narrow = random_model(workload, folder)
        self._narrow.save_pretrained(folder)
        self._wide = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(self._narrow.device)

    def check(
        self, name: str, as_expected: Callable[[dict], object], model: type | None = None, **options
    ) -> Row:
        """`as_expected` judges the graph report."""
        if model:
            ModelRegistry.register_model(model.__name__, model)
            options["hf_overrides"] = {"architectures": [model.__name__]}
        # An eager step, a long context, a one-token prompt, and decode batches that shrink to one row.
        # The short prompts then come again, for a mixed batch that fits a graph.
        prompts = self._workload.prompts([21, 9, 1, 3] if self._workload.rehearsal else [1500, 90, 1, 11])
        lengths = [3, 2, 5, 4] if self._workload.rehearsal else [24, 8, 32, 16]
        params = [
            SamplingParams(temperature=0, max_tokens=n, logprobs=_BEST, ignore_eos=True) for n in lengths
        ]
        try:
            with LLM(self._folder, gpu_memory_utilization=0.5, **self._workload.options | options) as llm:
                outputs = llm.generate(prompts, params, use_tqdm=False)
                outputs += llm.generate(prompts[2:], params[2:], use_tqdm=False)
                report = llm.graph_report()
        except JumarError as error:
            return Row(name, "FAILED", str(error))
        ours, theirs = torch.cat([self._errors(output) for output in outputs]).amax(0).tolist()
        causes = {hazard["op"] for hazard in report["hazards"]} | {f["reason"] for f in report["fallbacks"]}
        detail = (
            f"logprobs off by {ours:.3f}, transformers' bf16 by {theirs:.3f}; {report['mode']}, "
            f"{report['steps']['replayed']} steps replayed, {len(report['pieces'])} eager pieces"
        )
        passed = ours <= _ALLOWANCE * theirs and as_expected(report)
        return Row(name, "ok" if passed else "FAILED", "; ".join([detail, *sorted(causes)]))

    @torch.no_grad()
    def _errors(self, output: RequestOutput) -> Tensor:
        """[logprobs, 2]: ours and transformers' in bf16. Both references are fed our tokens."""
        answer = output.outputs[0]
        tokens = torch.tensor([[*output.prompt_token_ids, *answer.token_ids[:-1]]], device=self._wide.device)
        wide, narrow = (
            model(tokens, logits_to_keep=len(answer.token_ids)).logits[0].float().log_softmax(-1).cpu()
            for model in (self._wide, self._narrow)
        )
        errors = []
        for token, reported, right, rounded in zip(
            answer.token_ids, answer.logprobs, wide, narrow, strict=True
        ):
            errors += [(entry.logprob - right[t], rounded[t] - right[t]) for t, entry in reported.items()]
            errors.append(((right.max() - right[token]) / 2, 0))  # a near tie may tip, as both logits are off
        return torch.tensor(errors).abs()


def _sound(report: dict) -> bool:
    return report["verified"] and report["steps"]["replayed"] and not report["fallbacks"] + report["hazards"]


def _around_bincount(report: dict) -> bool:
    places = {(hazard["op"], hazard["file"]) for hazard in report["hazards"]}
    return places == {("bincount", planted.__file__)} and report["verified"] and report["steps"]["replayed"]


def _recovered(report: dict) -> bool:
    return report["fallbacks"] or report["pieces"]


def qwen3_5(workload: Workload) -> Row:
    folder = workload.folder("qwen3.5-0.8b", "hybrid", num_hidden_layers=2 if workload.rehearsal else 8)
    return _Checkpoint(workload, folder).check("Qwen3.5: parity", _sound, **_FEW_SIZES)


def check(workload: Workload) -> Iterator[Row]:
    yield _Checkpoint(workload, workload.folder("qwen3-0.6b", "whole")).check("parity", _sound)
    shallow = _Checkpoint(workload, workload.folder("qwen3-0.6b", "shallow", num_hidden_layers=2))
    yield shallow.check("planted bincount", _around_bincount, planted.WithBincount, **_FEW_SIZES)
    yield shallow.check("failed capture", _recovered, planted.WithHiddenWait, **_FEW_SIZES)
    if workload.device == "cpu" or torch.cuda.device_count() > 1:
        yield shallow.check("two ranks", _sound, tensor_parallel_size=2, **_FEW_SIZES)
    else:
        yield Row("two ranks", "skipped", "there is no second GPU")
