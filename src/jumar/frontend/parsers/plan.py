"""Settles for each request how its answers are read, and what a constraint on them binds."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from jumar.config.options import EngineOptions
from jumar.config.structured import FIELD, MAX_CONSTRAINT_LENGTH, StructuredOutputsParams
from jumar.errors import RequestError
from jumar.frontend.chat.call_formats import CALL_FORMATS, PLAIN_LIST, CallFormat
from jumar.frontend.chat.messages import message_text
from jumar.frontend.parsers.tools import ToolUse, call_grammar, strict_grammar, tool_use
from jumar.tokenizer import Tokenizer

# Enough for a marker that is spelled a byte at a time, and the newlines after it.
_END_TOKENS = 16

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
    """Where the model stands after a prompt. Only its end counts: an earlier marker may be a user's."""
    end = prompt.rstrip()
    if end.endswith(THINK):
        return Start.THINKING
    return Start.ANSWERING if end.endswith(END_THINK) else default


def start_within(unfinished: str) -> Start:
    """Where the model stands in a message that it continues."""
    is_thinking = unfinished.lstrip().startswith(THINK) and END_THINK not in unfinished
    return Start.THINKING if is_thinking else Start.ANSWERING


@dataclass(frozen=True)
class AnswerPlan:
    """How a request's answers are parsed: where their reasoning stands, and which tools they may call."""

    start: Start = Start.ANSWERING
    tools: ToolUse | None = None
    call_format: CallFormat = PLAIN_LIST
    marker_ids: Mapping[str, int] = field(default_factory=dict)
    """The markers that are tokens of their own. They must reach the parser even if they are special."""
    added_ids: Collection[int] = ()
    """The tokenizer's added tokens, where strict tools need them."""

    @property
    def parses(self) -> bool:
        return self.tools is not None or self.start is not Start.ANSWERING

    def bind(self, asked: StructuredOutputsParams | None) -> StructuredOutputsParams | None:
        """The constraint to enforce: what was asked for or the calls, once the thinking is over."""
        constraint = self._with_calls(asked)
        if constraint is None or constraint.after_token is not None or self.start is Start.ANSWERING:
            return constraint
        if END_THINK in self.marker_ids:
            opening = self.marker_ids.get(THINK) if self.start is Start.UNDECIDED else None
            return replace(constraint, after_token=self.marker_ids[END_THINK], opening_token=opening)
        if self.start is Start.THINKING:
            raise RequestError(
                f"the answer can be constrained only once the thinking ends, but {END_THINK} is no token of "
                "this model; leave reasoning_parser out, or set enable_thinking to false",
                FIELD,
            )
        return constraint

    def _with_calls(self, asked: StructuredOutputsParams | None) -> StructuredOutputsParams | None:
        if self.tools is None:
            return asked
        if asked is None and not self.tools.forced:
            if not self.tools.strict:
                return None
            grammar = strict_grammar(self.call_format, self.tools, self.marker_ids, self.added_ids)
            return StructuredOutputsParams(grammar=grammar)
        otherwise = _schema_of(asked) if asked and not self.tools.forced else None
        return StructuredOutputsParams(
            grammar=call_grammar(self.call_format, self.tools, self.marker_ids, otherwise)
        )


class AnswerPlanner:
    def __init__(self, options: EngineOptions, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._start = DEFAULT_STARTS[options.reasoning_parser] if options.reasoning_parser else None
        self._call_format = CALL_FORMATS[options.tool_call_parser] if options.tool_call_parser else None
        self.call_format = self._call_format or PLAIN_LIST

    def for_tokens(self, prompt: Sequence[int]) -> AnswerPlan:
        """The plan for a prompt that no chat template wrote."""
        if self._start is None or self._tokenizer is None:
            return AnswerPlan()
        end = self._tokenizer.decode(prompt[-_END_TOKENS:], skip_special_tokens=False)
        return self._plan(start_after(end, self._start), None)

    def for_chat(
        self,
        prompt: str,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        tool_choice: Any,
        parallel_tool_calls: bool,
    ) -> AnswerPlan:
        """The plan for a conversation. `variables` are those with which the template made `prompt`."""
        start = Start.ANSWERING
        if self._start is not None:
            if variables.get("continue_final_message"):
                start = start_within(message_text(messages[-1]))
            else:
                start = Start.UNDECIDED if variables.get("enable_thinking") is False else self._start
            start = start_after(prompt, start)
        if self._call_format is None and tool_choice is None:
            return self._plan(start, None)
        use = tool_use(variables.get("tools"), tool_choice, parallel_tool_calls)
        if use and not use.forced and self._call_format is None:
            raise RequestError('tool_choice "auto" needs the option tool_call_parser', "tool_choice")
        return self._plan(start, use)

    def _plan(self, start: Start, use: ToolUse | None) -> AnswerPlan:
        form = self.call_format
        markers = [*(form.markers if use else ()), *(() if start is Start.ANSWERING else (THINK, END_THINK))]
        assert self._tokenizer
        backend = self._tokenizer.backend
        ids = {marker: id_ for marker in markers if (id_ := backend.token_to_id(marker)) is not None}
        added = tuple(backend.get_added_tokens_decoder()) if use and use.strict else ()
        return AnswerPlan(start, use, form, ids, added)


def _schema_of(constraint: StructuredOutputsParams) -> Mapping[str, Any]:
    if constraint.json_object:
        return {"type": "object"}
    if constraint.json is None:
        raise RequestError(
            'only a JSON constraint leaves room for tool calls; set tool_choice to "none"', "tool_choice"
        )
    if isinstance(constraint.json, str) and len(constraint.json) > MAX_CONSTRAINT_LENGTH:
        raise RequestError(f"the schema may have {MAX_CONSTRAINT_LENGTH} characters", FIELD)
    try:
        schema = json.loads(constraint.json) if isinstance(constraint.json, str) else constraint.json
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, dict):
        raise RequestError(f"{FIELD}.json must be a JSON schema", FIELD)
    return schema
