"""A check that every engine, with its converted files and its driver, really runs the model."""

from dataclasses import dataclass

from comparison.engines import Engine
from comparison.shapes import Shape
from comparison.workspace import Unavailable
from jumar.cli.bench import Workload
from jumar.errors import JumarError
from jumar.loading.hub import ModelSource
from jumar.loading.tokenizer import load_tokenizer

PROMPT = "The capital of France is"
OUTPUT_TOKENS = 8


@dataclass(frozen=True)
class GivenPrompts(Workload):
    prompts: list[list[int]]


def print_answers(shape: Shape, bits: int, engines: list[Engine]) -> None:
    """As text for real weights, and as token ids for random ones."""
    tokenizer = shape.repository and load_tokenizer(ModelSource(shape.repository, shape.revision))
    prompt = tokenizer.encode(PROMPT) if tokenizer else [1, 2, 3, 4, 5]
    for engine in engines:
        for variant in engine.variants:
            try:
                with engine.launch(shape, bits, variant).start() as runner:
                    (answer,) = runner.run(GivenPrompts(1, len(prompt), OUTPUT_TOKENS, [prompt]))["answers"]
                outcome = repr(tokenizer.decode(answer) if tokenizer else answer)
            except (Unavailable, JumarError) as error:
                outcome = f"cannot run: {error}"
            print(f"{shape.name}, {bits} bits, {engine.name} ({variant}): {outcome}", flush=True)
