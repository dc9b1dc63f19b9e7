"""Peak memory while loading Qwen3-30B-A3B's shape in W8A8, as a multiple of the weights.

python benchmarks/load_memory.py [--layers 16]

The peak is that of the whole process, Python and torch included, until the graphs are captured and verified.
"""

import argparse
import resource
import sys
import time
from pathlib import Path

from jumar import LLM, SamplingParams
from jumar.config.options import EngineOptions
from jumar.executor.spec import make_spec
from jumar.loading.hub import ModelSource
from jumar.loading.model_config import load_model_config
from jumar.logs import format_bytes
from jumar.worker.worker import Worker

SHAPE = Path(__file__).parent / "shapes" / "qwen3-30b-a3b"
LIMIT = 1.15


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def weight_bytes(keywords):
    options = EngineOptions(**keywords)
    model = load_model_config(ModelSource(options.model), options.hf_overrides)
    return Worker(make_spec(options, model)).profile_memory().footprint.weights


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=16, help="Of the model's 48; each takes 0.6 GB.")
    keywords = {
        "model": str(SHAPE),
        "hf_overrides": {"num_hidden_layers": parser.parse_args().layers},
        "load_format": "dummy",
        "quantization": "ascend",
        "skip_tokenizer_init": True,
    }
    weights, start = weight_bytes(keywords), time.perf_counter()
    with LLM(**keywords) as llm:
        seconds, peak = time.perf_counter() - start, peak_bytes()
        params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
        (output,) = llm.generate([[1, 2, 3]], params, use_tqdm=False)
        report = llm.graph_report()
    print(f"weights  {format_bytes(weights)}, ready in {seconds:.1f} s")
    print(f"peak     {format_bytes(peak)}, {peak / weights:.3f} times the weights (at most {LIMIT})")
    print(f"graphs   {report['mode']}, verified: {report['verified']}")
    print(f"tokens   {output.outputs[0].token_ids}")
    sys.exit(peak > LIMIT * weights)


if __name__ == "__main__":
    main()
