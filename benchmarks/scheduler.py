"""The scheduler's time for each request, with a short queue and a long one. No model runs."""

import argparse
import random
import time
from statistics import median

from jumar.engine.messages import SequenceRequest
from jumar.engine.scheduler import Scheduler
from jumar.steps import Capacity, SamplingSpec, StepResult

QUEUES = (256, 2560)
# Room for half of the short queue, so that both queues wait and both fill their batches.
CAPACITY = Capacity(
    max_model_len=2048,
    max_num_seqs=128,
    max_num_batched_tokens=2048,
    block_size=16,
    num_blocks=4096,
    max_samples=128,
)


def make_requests(count: int) -> list[SequenceRequest]:
    """The lengths repeat, so that a request is on average the same work in either queue."""
    rng = random.Random(0)
    lengths = [(rng.randint(64, 512), rng.randint(16, 128)) for _ in range(min(QUEUES))]
    requests = []
    for seq_id in range(count):
        prompt_tokens, output_tokens = lengths[seq_id % len(lengths)]
        prompt = rng.choices(range(50_000), k=prompt_tokens)
        requests.append(SequenceRequest(seq_id, prompt, SamplingSpec(), output_tokens))
    return requests


def seconds_per_request(requests: list[SequenceRequest]) -> float:
    """Processor time from arrival to the last token, with prefix caching on."""
    scheduler = Scheduler(CAPACITY)
    started = time.process_time()
    for request in requests:
        scheduler.add(request)
    while scheduler.has_work():
        plan = scheduler.schedule()
        scheduler.update(plan, StepResult([[0] * chunk.samples for chunk in plan.chunks]))
    return (time.process_time() - started) / len(requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="rounds for each median; default: 5")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    queues = [make_requests(count) for count in QUEUES]
    rounds = [[seconds_per_request(queue) for queue in queues] for _ in range(args.repeats)]
    short, long = map(median, zip(*rounds, strict=True))
    for count, seconds in zip(QUEUES, (short, long), strict=True):
        print(f"{count:>5,} requests: {seconds * 1e6:.0f} µs each")
    print(f"ratio: {long / short:.2f}")


if __name__ == "__main__":
    main()
