"""How each family of models writes its tool calls. The parser, the grammar and the prompt all follow this."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class CallFormat:
    """A call is a JSON object with a name and arguments. Formats differ in what stands around it."""

    openers: tuple[str, ...]
    """The markers that announce calls."""
    unmarked: bool
    """Whether an answer may also begin with calls that nothing announces."""
    arguments_key: str
    begin: tuple[str, ...]
    between: tuple[str, ...]
    end: tuple[str, ...]
    """What the model was trained to write before, between and after its calls, each marker on its own."""
    closer: str | None = None
    listed: bool = False
    """Whether the calls are the items of a JSON list."""

    @cached_property
    def markers(self) -> tuple[str, ...]:
        return (*self.openers, self.closer) if self.closer else self.openers

    def write(self, calls: Sequence[tuple[str, str]], text: str = "") -> str:
        """An answer of `text` and then the calls, each given as the JSON of its name and of its arguments."""
        objects = (f'{{"name": {name}, "{self.arguments_key}": {arguments}}}' for name, arguments in calls)
        written = "".join((*self.begin, "".join(self.between).join(objects), *self.end))
        if text and self.openers and not written.startswith(self.openers):
            written = self.openers[0] + written
        return f"{text}\n{written}" if text else written


CALL_FORMATS = {
    "hermes": CallFormat(
        openers=("<tool_call>",),
        closer="</tool_call>",
        unmarked=False,
        arguments_key="arguments",
        begin=("<tool_call>", "\n"),
        between=("\n", "</tool_call>", "\n", "<tool_call>", "\n"),
        end=("\n", "</tool_call>"),
    ),
    "llama3_json": CallFormat(
        openers=("<|python_tag|>",),
        unmarked=True,
        arguments_key="parameters",
        begin=(),
        between=(";", " "),
        end=(),
    ),
    "granite": CallFormat(
        openers=("<|tool_call|>", "<tool_call>"),
        unmarked=True,
        listed=True,
        arguments_key="arguments",
        begin=("<|tool_call|>", "["),
        between=(",", " "),
        end=("]",),
    ),
}

PLAIN_LIST = CallFormat(
    openers=(),
    unmarked=True,
    listed=True,
    arguments_key="arguments",
    begin=("[",),
    between=(",", " "),
    end=("]",),
)
"""For calls that are enforced on a model whose own format is not known."""
