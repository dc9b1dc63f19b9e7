"""Served against offline throughput on the 16-way workload: python -m benchmarks.serving_cost [MODEL]

The two take turns, so that a machine's drift falls on both. Answers are streamed, and the client runs on the
same cores as the server.
"""

import argparse
from statistics import median

from jumar.cli.bench import WARM_UP, WORKLOADS, save_start, start_jumar
from jumar.cli.bench_serve import Load, measure
from tests.support.checkpoints import SMOLLM
from tests.support.server import Server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    workload = WORKLOADS["16-way"]
    offline, served = [], []
    save_start({"model": args.model})
    with Server(args.model) as server, start_jumar({"model": args.model}, quiet=True) as runner:
        load = Load(
            base_url=server.url,
            num_prompts=workload.requests,
            random_input_len=workload.prompt_tokens,
            random_output_len=workload.output_tokens,
        )
        runner.run(WARM_UP)
        for _ in range(args.repeats):
            offline.append(workload.counted_tokens / runner.run(workload)["seconds"])
            served.append(measure(load)["tokens_per_second"])
            print(f"offline {offline[-1]:.1f}, served {served[-1]:.1f} tokens/s", flush=True)
    ratio = median(ours / theirs for ours, theirs in zip(served, offline, strict=True))
    print(f"medians: offline {median(offline):.1f}, served {median(served):.1f} tokens/s, ratio {ratio:.1%}")


if __name__ == "__main__":
    main()
