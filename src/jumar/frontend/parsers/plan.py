"""Settles for each request how its answers are read, and what a constraint on them binds."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from jumar.config.declarations import brief
from jumar.config.options import EngineOptions
from jumar.config.structured import FIELD, StructuredOutputsParams, is_marker
from jumar.errors import RequestError
from jumar.frontend.chat.call_formats import CALL_FORMATS, HARMONY, PLAIN_LIST, CallFormat
from jumar.frontend.chat.messages import message_text
from jumar.frontend.chat.template import ChatTemplate
from jumar.frontend.chat.tokenizer import ChatTokenizer
from jumar.frontend.grammars.calls import CallGrammar, Functions, final_message
from jumar.frontend.grammars.constraints import schema_of
from jumar.frontend.parsers import detection, harmony
from jumar.frontend.parsers.calls import BARE_NAME
from jumar.frontend.parsers.thinking import CHANNELS, THINK_TAGS, THINKING_FORMATS, Start, ThinkingFormat
from jumar.frontend.parsers.tools import ToolUse, tool_use

# Enough for a marker that is spelled a byte at a time, and the newlines after it.
_END_TOKENS = 24


@dataclass(frozen=True)
class AnswerPlan:
    """How a request's answers are parsed: where their reasoning stands, and which tools they may call."""

    start: Start = Start.ANSWERING
    tools: ToolUse | None = None
    call_format: CallFormat = PLAIN_LIST
    thinking: ThinkingFormat = THINK_TAGS
    splits_thinking: bool = True
    """Only gpt-oss's thinking is read even where it is to stay content, since its headers must go."""
    marker_ids: Mapping[str, int] = field(default_factory=dict)
    """The markers that are tokens of their own. They must reach the parser even if they are special."""
    special_ids: Collection[int] = ()
    """All the tokens that no text matches in a grammar."""

    @property
    def parses(self) -> bool:
        return self.tools is not None or self.start is not Start.ANSWERING

    def frame(self) -> str:
        """A grammar around the rule `answer`, if a constraint on the answer must stand inside one."""
        if self.thinking is CHANNELS and self.start is not Start.ANSWERING and self.tools is None:
            return final_message(self.marker_ids, self.splits_thinking)
        return ""

    def bind(self, asked: StructuredOutputsParams | None) -> StructuredOutputsParams | None:
        """The constraint to enforce: what was asked for or the calls, once the thinking is over."""
        constraint, thinking = self._with_calls(asked), self.thinking
        if constraint is None or constraint.after_token is not None:
            return constraint
        if self.start is Start.ANSWERING or thinking is CHANNELS:
            return constraint
        if thinking.closer in self.marker_ids:
            opening = self.marker_ids.get(thinking.opener) if self.start is Start.UNDECIDED else None
            return replace(constraint, after_token=self.marker_ids[thinking.closer], opening_token=opening)
        if self.start is Start.THINKING and (asked or (self.tools and self.tools.forced)):
            raise RequestError(
                f"the answer can be constrained only once the thinking ends, but {thinking.closer} is no token "
                "of this model; leave reasoning_parser out, or set enable_thinking to false",
                FIELD,
            )
        return constraint

    def _with_calls(self, asked: StructuredOutputsParams | None) -> StructuredOutputsParams | None:
        use = self.tools
        if use is None or not (asked or use.forced or use.strict or use.restricted):
            return asked
        is_free = asked is None and not use.forced
        schemas = {
            n: {"type": "object"} if is_free and n not in use.strict else s for n, s in use.schemas.items()
        }
        grammar = CallGrammar(self.call_format, Functions(schemas, use.strict, use.parallel), self.marker_ids)
        if is_free:
            return StructuredOutputsParams(grammar=grammar.text_then_calls(self.special_ids))
        otherwise = None
        if asked and not use.forced and (otherwise := schema_of(asked)) is None:
            raise RequestError(
                'only a JSON constraint leaves room for tool calls; set tool_choice to "none"', "tool_choice"
            )
        return StructuredOutputsParams(grammar=grammar.calls(otherwise, self.splits_thinking))


class AnswerPlanner:
    """The options name the model's formats. What they leave open is found from the request's chat template."""

    def __init__(self, options: EngineOptions, tokenizer: ChatTokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._for_calls = options.tool_call_parser
        self._for_thinking = options.reasoning_parser
        self._marker_ids: dict[tuple[str, ...], dict[str, int]] = {}

    def written_format(self, template: ChatTemplate, messages: Any, tools: Any) -> CallFormat:
        """How to show a conversation's tools and calls, where its template does not. It has not been checked yet."""
        turns = messages if isinstance(messages, list | tuple) else ()
        has_calls = any(
            isinstance(m, dict) and (m.get("tool_calls") or m.get("function_call")) for m in turns
        )
        return (self._call_format(template) if self._for_calls or tools or has_calls else None) or PLAIN_LIST

    def for_tokens(self, prompt: Sequence[int]) -> AnswerPlan:
        """The plan for a prompt that no chat template wrote."""
        if self._for_thinking is None or self._tokenizer is None:
            return AnswerPlan()
        thinking = self._thinking(self._tokenizer.chat_template)
        end = self._tokenizer.decode(prompt[-_END_TOKENS:], skip_special_tokens=False)
        return self._with_markers(AnswerPlan(thinking.start_after(end, {}), thinking=thinking))

    def for_chat(
        self,
        prompt: str,
        template: ChatTemplate,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        tool_choice: Any,
        parallel_tool_calls: bool,
        split_thinking: bool = False,
    ) -> AnswerPlan:
        """The plan for a conversation, of which `template` and its `variables` made `prompt`."""
        form = self._call_format(template) if variables.get("tools") else None
        use = self._tool_use(form, variables.get("tools"), tool_choice, parallel_tool_calls)
        splits = split_thinking or self._for_thinking is not None
        if splits:
            detection.log_parsers(template, self._for_calls, self._for_thinking)
        thinking = self._thinking(template)
        if thinking is CHANNELS or form is HARMONY:  # Either is part of the other.
            thinking, form = CHANNELS, HARMONY
        start = Start.ANSWERING
        if splits or thinking is CHANNELS:
            unfinished = message_text(messages[-1]) if variables.get("continue_final_message") else None
            start = thinking.start_after(prompt, variables, unfinished)
        return self._with_markers(AnswerPlan(start, use, form or PLAIN_LIST, thinking, splits))

    def _call_format(self, template: ChatTemplate) -> CallFormat | None:
        if self._for_calls:
            return CALL_FORMATS.get(self._for_calls)
        detection.log_parsers(template, self._for_calls, self._for_thinking)
        return CALL_FORMATS.get(detection.tool_call_parser(template) or "")

    def _thinking(self, template: ChatTemplate | None) -> ThinkingFormat:
        name: str | None = self._for_thinking
        if name in (None, "auto") and template:
            name = detection.reasoning_parser(template)
        # Some models think in these tags though their templates never mention them.
        return THINKING_FORMATS.get(name or "", THINK_TAGS)

    def _tool_use(self, form: CallFormat | None, tools: Any, choice: Any, parallel: bool) -> ToolUse | None:
        if not tools and choice in (None, "auto", "none"):
            return None
        if form is None and choice is None:
            return None
        use = tool_use(tools, choice, parallel)
        if use and form is None and not use.forced:
            raise RequestError(
                'tool_choice "auto", the default with tools, needs to know how the model writes its calls, and '
                "its chat template shows no format that Jumar has; name one as tool_call_parser "
                '(--tool-call-parser), or set tool_choice to "none", "required" or a function',
                "tool_choice",
            )
        for name in use.schemas if use and form and not form.is_object else ():
            if not BARE_NAME.fullmatch(name) or name != name.strip() or (form is HARMONY and " " in name):
                message = f"this model cannot write the name {brief(name)}; use letters, digits, _ and -"
                raise RequestError(message, "tools")
        return use

    def _with_markers(self, plan: AnswerPlan) -> AnswerPlan:
        if not plan.parses:
            return plan
        thinking = plan.thinking
        texts = plan.call_format.markers if plan.tools else ()
        if thinking is CHANNELS:
            texts = harmony.MARKERS
        if texts not in self._marker_ids:
            whole = "\n".join(texts)
            self._marker_ids[texts] = {
                marker: id_ for marker, id_ in self._special.items() if marker in whole
            }
        ids = dict(self._marker_ids[texts])
        assert self._tokenizer
        for marker in () if plan.start is Start.ANSWERING else (thinking.opener, thinking.closer):
            if (id_ := self._tokenizer.backend.token_to_id(marker)) is not None:
                ids[marker] = id_
        return replace(plan, marker_ids=ids, special_ids=tuple(self._special.values()))

    @cached_property
    def _special(self) -> dict[str, int]:
        assert self._tokenizer
        added = self._tokenizer.backend.get_added_tokens_decoder()
        return {token.content: id_ for id_, token in added.items() if is_marker(token)}
