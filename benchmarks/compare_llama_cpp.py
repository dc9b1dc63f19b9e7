"""Jumar beside a natively built llama.cpp: the same shape, threads and work, in alternating runs.

    python benchmarks/compare_llama_cpp.py benchmarks/shapes/qwen3-0.6b

The first run compiles llama.cpp, which takes about ten minutes, into an environment of its own. A trial round
then finds llama.cpp's fastest variant for each workload, and Jumar is judged against that one. Linux only.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from jumar.backends.cpu.host import usable_cores
from jumar.cli.bench import WARM_UP, WORKLOADS, Runner, import_torch_seconds, memory_in_use, start_jumar

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jumar"
VARIANTS = ("f16-fa", "f16-nofa", "bf16-fa", "bf16-nofa")
MIB = 2**20


def say(message):
    print(message, file=sys.stderr, flush=True)


def peer_python(venv):
    python = venv / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    if subprocess.run([python, "-c", "import gguf, llama_cpp"], capture_output=True).returncode:
        say(f"building llama.cpp for this CPU in {venv}")
        # A cached or published wheel may have been built for a lesser CPU.
        install = [python, "-m", "pip", "install", "--no-cache-dir", "--no-binary", "llama-cpp-python"]
        native = os.environ | {"CMAKE_ARGS": "-DGGML_NATIVE=ON"}
        subprocess.run([*install, "llama-cpp-python", "gguf"], env=native, stdout=sys.stderr, check=True)
    return python


def model_folder(python, shape, models):
    config = shape / "config.json"
    folder = models / f"{shape.resolve().name}-{hashlib.sha256(config.read_bytes()).hexdigest()[:8]}"
    if not (folder / "config.json").exists():
        say(f"writing random weights to {folder}")
        subprocess.run([python, HERE / "random_model.py", config, folder], check=True)
    return folder


def rate(runner, name):
    return WORKLOADS[name].counted_tokens / runner.run(WORKLOADS[name])["seconds"]


class Comparison:
    def __init__(self, python, folder, threads, repeats):
        self.python, self.folder, self.threads, self.repeats = python, folder, threads, repeats
        self.keywords = {"model": str(folder), "skip_tokenizer_init": True}

    def start(self, engine, quiet=True):
        if engine == "jumar":
            return start_jumar(self.keywords, quiet)
        storage, attention = engine.split("-")
        gguf = self.folder / f"{storage}.gguf"
        return Runner([self.python, HERE / "llama_cpp_child.py", gguf, str(self.threads), attention])

    def best_variants(self, variants):
        if len(variants) == 1:
            return dict.fromkeys(WORKLOADS, variants[0])
        rates = defaultdict(dict)
        for variant in variants:
            with self.start(variant) as runner:
                runner.run(WARM_UP)
                for name in WORKLOADS:
                    rates[name][variant] = rate(runner, name)
                    say(f"trial: {name} {variant} {rates[name][variant]:.1f}")
        return {name: max(rates[name], key=rates[name].get) for name in WORKLOADS}

    def throughput(self, best):
        """Median rates by (workload, engine), and each engine's last word on its memory."""
        rates = defaultdict(list)
        with ExitStack() as stack:
            engines = ["jumar", *sorted(set(best.values()))]
            runners = {engine: stack.enter_context(self.start(engine, quiet=False)) for engine in engines}
            for runner in runners.values():
                runner.run(WARM_UP)
            for repeat in range(self.repeats):
                for name in WORKLOADS:
                    # Taking turns to go first cancels a machine that is speeding up or slowing down.
                    for engine in (best[name], "jumar") if repeat % 2 else ("jumar", best[name]):
                        rates[name, engine].append(rate(runners[engine], name))
                        say(f"round {repeat + 1}: {name} {engine} {rates[name, engine][-1]:.1f}")
            memory = {engine: runner.run(WARM_UP) for engine, runner in runners.items()}
        return {key: median(runs) for key, runs in rates.items()}, memory

    def start_up(self, variant):
        seconds = defaultdict(list)
        # The first round only brings the files into the page cache.
        for _ in range(1 + self.repeats):
            for name, engine in (("jumar", "jumar"), ("llama.cpp", variant)):
                with self.start(engine) as runner:
                    seconds[name].append(runner.start_seconds)
            seconds["import torch"].append(import_torch_seconds())
        return {name: median(runs[1:]) for name, runs in seconds.items()}

    def run(self, variants):
        best = self.best_variants(variants)
        rates, memory = self.throughput(best)
        return {
            "threads": self.threads,
            "repeats": self.repeats,
            "tokens_per_second": {
                name: {"jumar": rates[name, "jumar"], "llama.cpp": rates[name, variant], "variant": variant}
                for name, variant in best.items()
            },
            "start_seconds": self.start_up(best["decode"]),
            "peak_bytes": {
                "jumar": memory["jumar"]["peak_bytes"],
                "llama.cpp": memory[best["16-way"]]["peak_bytes"],
            },
            **memory_in_use(self.keywords, memory["jumar"]["kv_tokens"]),
        }


def print_table(results):
    def row(label, pair, note, unit=1):
        ours, theirs = pair["jumar"] / unit, pair["llama.cpp"] / unit
        print(f"{label:<16}{ours:>10.2f}{theirs:>11.2f}{ours / theirs:>7.2f}  {note}")

    print(f"{results['threads']} threads, medians of {results['repeats']}")
    print(f"{'':<16}{'Jumar':>10}{'llama.cpp':>11}{'ratio':>7}")
    for name, pair in results["tokens_per_second"].items():
        row(f"{name}, tok/s", pair, f"llama.cpp at its best: {pair['variant']}")
    start, peak = results["start_seconds"], results["peak_bytes"]
    row("start, s", start, f"{start['jumar'] - start['import torch']:.2f} s more than `import torch`")
    beyond = peak["jumar"] - results["weight_bytes"] - results["kv_bytes"]
    row("peak, MiB", peak, f"{beyond / MIB:.0f} MiB beyond weights and KV in use", MIB)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("--threads", type=int, default=usable_cores(), help="for both engines")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--variants", nargs="+", choices=VARIANTS, default=VARIANTS, help="fa: flash attention"
    )
    parser.add_argument("--venv", type=Path, default=CACHE / "peers", help="llama.cpp's environment")
    parser.add_argument("--models", type=Path, default=CACHE / "shapes", help="where the weights are kept")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if not (args.shape / "config.json").is_file():
        parser.error(f"{args.shape} has no config.json")
    if min(args.repeats, args.threads) < 1:
        parser.error("--repeats and --threads must be at least 1")

    python = peer_python(args.venv)
    folder = model_folder(python, args.shape, args.models)
    os.environ["JUMAR_NUM_THREADS"] = str(args.threads)
    results = Comparison(python, folder, args.threads, args.repeats).run(args.variants)
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        print_table(results)


if __name__ == "__main__":
    main()
