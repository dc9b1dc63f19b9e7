"""Tells a model's thinking from its answer."""

from enum import Enum, auto

from jumar.frontend.parsers.cursor import Cursor, Reading, Sink, Trimmed

THINK = "<think>"
END_THINK = "</think>"


class Start(Enum):
    """Where the model stands when it writes its first token."""

    THINKING = auto()
    ANSWERING = auto()
    UNDECIDED = auto()
    """It thinks if it begins with the marker."""


# For each parser: where a prompt that does not settle it leaves the model. R1 often omits the first marker.
DEFAULT_STARTS = {"qwen3": Start.UNDECIDED, "deepseek_r1": Start.THINKING}


def start_after(prompt: str, default: Start) -> Start:
    """Only the prompt's end counts, which the template wrote. A marker before that may be a user's text."""
    end = prompt.rstrip()
    if end.endswith(THINK):
        return Start.THINKING
    return Start.ANSWERING if end.endswith(END_THINK) else default


def start_within(unfinished: str) -> Start:
    """For a message that the model continues."""
    is_thinking = unfinished.lstrip().startswith(THINK) and END_THINK not in unfinished
    return Start.THINKING if is_thinking else Start.ANSWERING


def read_reasoning(cursor: Cursor, start: Start, sink: Sink) -> Reading[None]:
    """Reads up to the answer, less the newlines that templates put around both markers.

    Where there is no thinking, the blanks that were read in search of it stay held.
    """
    if start is Start.ANSWERING:
        return
    yield from cursor.space()
    if (yield from cursor.take(THINK)):
        yield from cursor.newlines()
        cursor.release()
    elif start is Start.UNDECIDED:
        return
    thought = Trimmed(sink, "\n")
    thought(cursor.release().lstrip("\n"))
    yield from cursor.until([END_THINK], thought)
    yield from cursor.newlines()
    cursor.release()
