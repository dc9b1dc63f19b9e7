"""Tokens a second on a CPU with speculation and without, on copying a text and on ordinary chat."""

import argparse
import json
import time
from statistics import median

from jumar import SamplingParams
from jumar.config.options import EngineOptions
from jumar.frontend.offline import OfflineEngine

NGRAM = {"method": "ngram", "num_speculative_tokens": 8, "prompt_lookup_min": 2, "prompt_lookup_max": 4}

PASSAGES = [
    "The party left the hut at three in the morning, while the snow bridges were still frozen. They crossed the "
    "glacier on one rope, reached the foot of the ridge at sunrise, and stopped there to melt water. Above the "
    "second tower the rock was loose, so the leader moved slowly and placed protection every few metres. Clouds "
    "rose from the southern valley before noon. They turned back an hour below the summit, and were at the hut "
    "again when the first thunder came.",
    "A lighthouse keeper's day began with the lens. Salt had to be wiped from every prism, the wick trimmed, and "
    "the clockwork wound by hand. Oil arrived twice a year by boat, together with flour, letters and newspapers "
    "that were months old. In fog the keeper rang a bell every thirty seconds, sometimes for days. The log "
    "recorded the wind, passing ships and each repair, and an inspector could ask to see it without warning.",
    "Sourdough needs only flour, water, salt and time. Feed the starter in the evening and leave it somewhere "
    "warm. Next morning, mix it with the other ingredients and fold the dough every half hour until it holds its "
    "shape. Let it rise overnight in a cold room, then bake it in a covered pot for twenty minutes and uncovered "
    "for twenty more. Wait until the loaf has cooled before you cut it, or the crumb will turn gummy.",
]
QUESTIONS = [
    "Why is the sky blue?",
    "Give me some advice for my first job interview.",
    "Write a short story about a cat who learns to sail.",
    "What is the difference between a list and a tuple in Python?",
    "Plan a weekend in Lisbon for two people.",
    "How do vaccines work?",
    "Write an email that asks my landlord to fix the heating.",
    "What should I cook tonight? I have rice, eggs and spinach.",
]


def copying(passage: str) -> list[dict[str, str]]:
    """The answer's first words are given, or a small model may talk about the text instead."""
    return [
        {"role": "user", "content": f"Repeat this text word for word:\n\n{passage}"},
        {"role": "assistant", "content": " ".join(passage.split()[:3])},
    ]


def race(engines: list[OfflineEngine], batch: list, params: SamplingParams) -> tuple[int, list[float]]:
    """The tokens in the answers, and each engine's seconds.

    Whichever is behind takes the next step, since a machine's speed drifts by more than the loss sought.
    """
    begun = batch[0][-1]["role"] == "assistant"
    answers = []
    for engine in engines:
        inputs, own = engine.inputs, {}
        for messages in batch:
            prompt = inputs.encode_chat(
                messages, add_generation_prompt=not begun, continue_final_message=begun
            )
            (sequence,) = inputs.admit(inputs.check(prompt, params)).sequences
            engine.core.add(sequence)
            own[sequence.seq_id] = []
        answers.append(own)
    seconds, counts = [0.0, 0.0], [0, 0]
    while busy := [side for side in (0, 1) if engines[side].core.has_work()]:
        side = min(busy, key=counts.__getitem__)
        started = time.perf_counter()
        updates = engines[side].core.step()
        seconds[side] += time.perf_counter() - started
        for update in updates:
            answers[side][update.seq_id] += update.tokens
            counts[side] += len(update.tokens)
    if list(answers[0].values()) != list(answers[1].values()):
        raise SystemExit("Speculation changed an answer.")
    return counts[0], seconds


def drafted(engine: OfflineEngine) -> tuple[int, int]:
    stats = engine.core.stats().drafts
    return sum(stats.accepted), stats.tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--speculative-config", type=json.loads, default=NGRAM, metavar="JSON")
    parser.add_argument("--repeats", type=int, default=3, help="rounds for each median; default: 3")
    parser.add_argument("--tokens", type=int, default=90, help="in each answer, at most; default: 90")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")

    greedy = SamplingParams(temperature=0, max_tokens=args.tokens)
    sampled = SamplingParams(temperature=0.7, seed=0, max_tokens=args.tokens)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    workloads = {  # batches, run one after another
        "copying": ([[copying(passage)] for passage in PASSAGES], greedy),
        "chat, greedy": ([[chat] for chat in chats[:4]], greedy),
        "chat, sampled": ([[chat] for chat in chats[4:]], sampled),
        "chat, 8 at once": ([chats], sampled),
    }
    options = {
        "enable_prefix_caching": False,
        "max_model_len": 2048,
        "device": "cpu",
        "enable_startup_cache": False,
    }
    engines = [
        OfflineEngine(EngineOptions(args.model, speculative_config=config, **options))
        for config in (None, args.speculative_config)
    ]

    race(engines, chats[:1], SamplingParams(seed=0, max_tokens=8))
    print(f"Output tokens a second, prompts' time included; medians of {args.repeats}")
    print(f"{'':<18}{'plain':>7}{'speculating':>13}{'ratio':>7}{'accepted':>15}  ratio in each round")
    for name, (batches, params) in workloads.items():
        rounds, before = [], drafted(engines[1])
        for _ in range(args.repeats):
            races = [race(engines, batch, params) for batch in batches]
            tokens = sum(count for count, _ in races)
            rounds.append([tokens / sum(seconds[side] for _, seconds in races) for side in (0, 1)])
        plain, speculating = map(median, zip(*rounds, strict=True))
        ratios = [fast / slow for slow, fast in rounds]
        accepted = " of ".join(str(now - then) for now, then in zip(drafted(engines[1]), before, strict=True))
        each = " ".join(f"{ratio:.2f}" for ratio in ratios)
        print(
            f"{name:<18}{plain:>7.1f}{speculating:>13.1f}{median(ratios):>7.2f}{accepted:>15}  {each}",
            flush=True,
        )


if __name__ == "__main__":
    main()
