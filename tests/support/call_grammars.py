"""Plans for answers with tool calls, and their grammars under llguidance, on a vocabulary of bytes and markers."""

import re
from functools import cache
from itertools import pairwise

from llguidance import LLMatcher, LLTokenizer

from jumar.config.options import EngineOptions
from jumar.frontend.chat.template import ChatTemplate
from jumar.frontend.parsers.answer import AnswerParser
from jumar.frontend.parsers.events import as_message
from jumar.frontend.parsers.plan import AnswerPlanner
from jumar.grammar_matchers import _Vocabulary
from jumar.loading.hub import ModelSource
from jumar.loading.tokenizer import load_tokenizer
from tests.support.checkpoints import DATA

PLAIN = ChatTemplate("{% for m in messages %}{{ m.content }}{% endfor %}", {})
MARKERS = re.findall(
    r"\S+",
    """<think> </think> <tool_call> </tool_call> <|tool_call|> <|python_tag|> <|python_start|> <arg_key> </arg_key>
    <arg_value> </arg_value> <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|>
    <|tool_call_argument_begin|> <|tool_call_end|> <|tool_call_start|> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜>
    <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜> ｜DSML｜ <minimax:tool_call> </minimax:tool_call>
    <|tool_call> <tool_call|> <|"|> <|channel> <channel|> [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]
    <|start|> <|channel|> <|message|> <|constrain|> <|end|> <|call|>""",
)


class Model:
    """With `special`, every family's markers are special tokens. Otherwise they are spelled in bytes."""

    def __init__(self, special, source=DATA / "tiny-qwen3-moe"):
        self.tokenizer = tokenizer = load_tokenizer(ModelSource(str(source)))
        if special:
            tokenizer.backend.add_special_tokens(MARKERS)
            self.tokenizer = tokenizer = type(tokenizer)(tokenizer.backend, tokenizer.special_tokens)
        self.end = tokenizer.eos_token_id
        self.tokens = LLTokenizer(
            _Vocabulary(tokenizer, tokenizer.backend.get_vocab_size(), self.end), eos_token=self.end
        )

    def plan(
        self, tools, choice="required", template=PLAIN, prompt="", split=False, parallel=True, **options
    ):
        planner = AnswerPlanner(EngineOptions("m", **options), self.tokenizer)
        return planner.for_chat(prompt, template, [], {"tools": tools}, choice, parallel, split)

    def matcher(self, grammar):
        matcher = LLMatcher(self.tokens, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepts(self, grammar, text):
        """Whether the masks let it be written, and end there."""
        matcher = self.matcher(grammar)
        tokens = [*self.tokenizer.encode(text, add_special_tokens=False), self.end]
        return all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in tokens)

    def walk(self, grammar, rng):
        """The text of a random answer, which favours punctuation and markers so as to end."""
        matcher, drawn = self.matcher(grammar), []
        closing = {
            *self.tokenizer.encode("\"')]},<\n", add_special_tokens=False),
            *range(self.end, self.tokens.vocab_size),
        }
        while drawn[-1:] != [self.end]:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            favoured = closing.intersection(allowed) if rng.random() < 0.5 else None
            drawn.append(rng.choice(sorted(favoured or allowed)))
            assert matcher.consume_token(drawn[-1]), matcher.get_error()
        return self.tokenizer.decode(drawn[:-1], skip_special_tokens=False)


model = cache(Model)


def read(plan, text, cuts=()):
    """The message, from the text in pieces."""
    parser = AnswerParser(plan)
    events = [e for a, b in pairwise([0, *cuts, len(text)]) for e in parser.feed(text[a:b], False)]
    return as_message([*events, *parser.feed("")])


def function(name, parameters, **fields):
    return {
        "type": "function",
        "function": {"name": name, "description": "Does it.", "parameters": parameters, **fields},
    }
