"""How each family of models marks its thinking, and where a prompt leaves the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from jumar.frontend.parsers.cursor import Cursor, Reading, Sink, Trimmed


class Start(Enum):
    """Where the model stands when it writes its first token."""

    THINKING = auto()
    ANSWERING = auto()
    UNDECIDED = auto()
    """It thinks if it begins with the marker."""


@dataclass(frozen=True)
class ThinkingFormat:
    opener: str
    closer: str
    label: str = ""
    """Text that completes the opener."""
    usual_start: Start = Start.UNDECIDED
    """Where a prompt that does not settle it leaves the model."""
    needs_switch: bool = False
    """Whether the model thinks only if the template's variables ask for it."""

    def start_after(self, prompt: str, variables: Mapping[str, Any], unfinished: str | None = None) -> Start:
        """Only a prompt's end counts, as an earlier marker may be a user's. `unfinished` is a continued message."""
        end = prompt.rstrip()
        if self is CHANNELS:
            return Start.UNDECIDED if end.endswith("<|start|>assistant") else Start.ANSWERING
        if end.endswith((self.opener + self.label, self.closer)):
            return Start.ANSWERING if end.endswith(self.closer) else Start.THINKING
        if unfinished is not None:
            is_thinking = unfinished.lstrip().startswith(self.opener) and self.closer not in unfinished
            return Start.THINKING if is_thinking else Start.ANSWERING
        switches = variables.get("enable_thinking"), variables.get("thinking")
        is_off = not any(switches) and (self.needs_switch or False in switches)
        return Start.UNDECIDED if is_off else self.usual_start

    def read(self, cursor: Cursor, start: Start, sink: Sink, other_ends: Sequence[str] = ()) -> Reading[None]:
        """Reads up to the answer, less the newlines that templates put around both markers.

        Where there is no thinking, the blanks that were read in search of it stay held.
        """
        if start is Start.ANSWERING:
            return
        yield from cursor.space()
        if (yield from cursor.take(self.opener)):
            yield from cursor.take(self.label)
            yield from cursor.newlines()
            cursor.release()
        elif start is Start.UNDECIDED:
            return
        thought = Trimmed(sink, "\n")
        thought(cursor.release().lstrip("\n"))
        yield from cursor.before([self.closer, *other_ends], thought)
        yield from cursor.take(self.closer)
        yield from cursor.newlines()
        cursor.release()


THINK_TAGS = ThinkingFormat("<think>", "</think>")
CHANNELS = ThinkingFormat("<|channel|>analysis", "<|end|>")
"""gpt-oss thinks in a message of its own. `harmony.py` reads it."""

_OPENED = replace(THINK_TAGS, usual_start=Start.THINKING)  # R1 often omits the first marker
_SWITCHED = replace(_OPENED, needs_switch=True)

THINKING_FORMATS = {
    "openai_gptoss": CHANNELS,
    "gemma4": ThinkingFormat("<|channel>", "<channel|>", label="thought"),
    "mistral": ThinkingFormat("[THINK]", "[/THINK]"),
    **dict.fromkeys(("qwen3", "glm45", "glm47", "kimi_k2", "nemotron_v3"), THINK_TAGS),
    **dict.fromkeys(("deepseek_r1", "minimax_m2"), _OPENED),
    **dict.fromkeys(("deepseek_v3", "deepseek_v4"), _SWITCHED),
}
"""By vLLM's names for their parsers."""
