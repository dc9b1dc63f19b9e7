"""Reads a command line as vLLM would, and rewrites it in the one spelling that argparse is given."""

import argparse
import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jumar.cli.flags import flag_for, json_argument
from jumar.cli.json_values import json_or_text, read_json, set_key
from jumar.config.declarations import brief, suggestion
from jumar.config.vllm_flags import ALIASES, SHAPES, Shape, screen
from jumar.errors import ConfigError

# Other words that start with a dash, such as "-3" and "- a list item", are values.
_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=.*)?", re.DOTALL)
_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class Launch(NamedTuple):
    words: list[str]
    warnings: list[str]


def starts_an_engine(parser: argparse.ArgumentParser) -> bool:
    return any(action.dest == "model" and not action.option_strings for action in parser._actions)


def add_launch_flags(parser: argparse.ArgumentParser) -> None:
    """`rewrite` consumes these two itself. They are declared for its reader and for the help."""
    group = parser.add_argument_group("as in vLLM", "Its other flags are listed in docs/launch-commands.md.")
    group.add_argument("--model", metavar="MODEL", help="In place of the positional argument.")
    group.add_argument("--config", metavar="FILE", help="A YAML file of flags; the command line wins.")


def rewrite(parser: argparse.ArgumentParser, words: Sequence[str]) -> Launch:
    """The words for `parser`, with vLLM's other flags taken out. Raises `ConfigError`."""
    reader = _Reader(parser)
    positionals, given = reader.read_words(words)
    _settle_model(positionals, given)
    if config := given.pop("config", None):
        given = _overlay(reader.read_file(_only_one(config.texts, "--config file")), given)
    model = given.pop("model").texts[-1] if "model" in given else reader.recover_model(given)

    own, foreign = [], {}
    for name, setting in given.items():
        with _blaming(flag_for(name)):
            if name in reader.actions:
                own += _canonical_words(reader.actions[name], setting)
            else:
                foreign[name] = _plain_value(setting)
    return Launch([*own, "--", model], screen(foreign, flag_for))


@dataclass
class _Setting:
    """All that was said about one flag, in order."""

    shape: Shape
    texts: list[str] = field(default_factory=list)
    """A switch's are "true" and "false"."""
    keys: list[tuple[list[str], Any]] = field(default_factory=list)
    """The paths and values of dotted keys. They apply on top of the last text, wherever they stood."""


class _Spelling(NamedTuple):
    name: str
    keys: list[str]
    negated: bool


class _Reader:
    """Knows a command's own flags and vLLM's. Where both have a name, it is the command's."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self.actions = {
            _long_flags(action)[0].removeprefix("--").replace("-", "_"): action
            for action in parser._actions
            if _long_flags(action)
        }
        self._shapes = SHAPES | {name: _shape_of(action) for name, action in self.actions.items()}
        self._long_lists: list[tuple[str, str]] = []
        """Each list flag that took several words in a row, with the last of them."""

    def read_words(self, words: Sequence[str]) -> tuple[list[str], dict[str, _Setting]]:
        positionals: list[str] = []
        given: dict[str, _Setting] = {}
        rest = deque(words)
        while rest:
            word = rest.popleft()
            if word == "--":
                return [*positionals, *rest], given
            if not _FLAG.fullmatch(word):
                positionals.append(word)
                continue
            flag, equals, text = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
            spelling = self._resolve(flag)
            self._record(given, spelling, [text] if equals else self._take_values(spelling.name, rest))
        return positionals, given

    def read_file(self, path: str) -> dict[str, _Setting]:
        from jumar.cli.config_file import read_config_file  # only --config pays for importing yaml

        given: dict[str, _Setting] = {}
        with _blaming(f"--config {path}"):
            for key, value in read_config_file(path).items():
                spelling = self._resolve("--" + key.removeprefix("--"))
                if spelling.name in ("config", "help"):
                    raise ConfigError(f"{key} belongs on the command line")
                if not value and spelling.name == "api_key":  # a slip here would leave the server open
                    raise ConfigError(f"{key} is empty; give a value, or leave it out")
                if value is None or (value == [] and not spelling.keys):
                    continue
                if isinstance(value, str):
                    self._record(given, spelling, [value])
                elif spelling.keys:
                    self._record(given, spelling, [json.dumps([json_or_text(item) for item in value])])
                elif self._may_repeat(spelling.name):
                    self._record(given, spelling, value)
                else:
                    raise ConfigError(f"{key} takes one value, not a list")
        return given

    def recover_model(self, given: dict[str, _Setting]) -> str:
        """A list runs up to the next flag, so it also takes a MODEL that comes right after it.

        Only vLLM's lists give a word back: the last of ours could be an API key, to be sent to a hub.
        """
        if not self._long_lists:
            raise ConfigError("MODEL is missing: give a folder or a model id")
        name, last = self._long_lists[-1]
        if len(self._long_lists) > 1 or name in self.actions or name == "api_key":
            raise ConfigError(f"MODEL is missing: put it before {flag_for(name)}, which takes a list")
        given[name].texts.remove(last)
        return last

    def _resolve(self, flag: str) -> _Spelling:
        stem, *keys = flag.split(".")
        stem = stem.replace("_", "-")
        name = ALIASES.get(stem) or stem.removeprefix("--").replace("-", "_")
        negated = name not in self._shapes and self._shapes.get(name.removeprefix("no_")) is Shape.SWITCH
        if negated:
            name = name.removeprefix("no_")
        if name not in self._shapes:
            known = [*map(flag_for, self._shapes), *ALIASES]
            known += [flag_for(f"no_{name}") for name, shape in self._shapes.items() if shape is Shape.SWITCH]
            raise ConfigError(f"unknown argument {stem[:80]}{suggestion(stem[:80], known)}")
        if keys and self._shapes[name] is not Shape.JSON:
            raise ConfigError(f"{flag_for(name)} takes no dotted keys")
        return _Spelling(name, keys, negated)

    def _take_values(self, name: str, rest: deque[str]) -> list[str]:
        shape = self._shapes[name]
        if shape is Shape.SWITCH:
            return ["true"]
        texts: list[str] = []
        while (
            rest and rest[0] != "--" and not _FLAG.fullmatch(rest[0]) and (shape is Shape.LIST or not texts)
        ):
            texts.append(rest.popleft())
        if not texts:
            raise ConfigError(f"{flag_for(name)} needs a value")
        if len(texts) > 1:
            self._long_lists.append((name, texts[-1]))
        return texts

    def _record(self, given: dict[str, _Setting], spelling: _Spelling, texts: list[str]) -> None:
        name, keys, negated = spelling
        setting = given.setdefault(name, _Setting(self._shapes[name]))
        with _blaming(flag_for(name)):
            if name == "compilation_config" and not keys and texts[0].isdecimal():
                keys = ["level"]  # so that -O3 joins the other keys
            if keys:
                setting.keys.append((keys, json_or_text(texts[0])))
            elif setting.shape is Shape.SWITCH:
                setting.texts.append(json.dumps(_truth(texts[0]) != negated))
            else:
                setting.texts += texts

    def _may_repeat(self, name: str) -> bool:
        if name in self.actions:
            return isinstance(self.actions[name], argparse._AppendAction)
        return self._shapes[name] in (Shape.LIST, Shape.VALUE)


def _long_flags(action: argparse.Action) -> list[str]:
    return [flag for flag in action.option_strings if flag.startswith("--")]


def _shape_of(action: argparse.Action) -> Shape:
    if action.nargs == 0:
        return Shape.SWITCH
    if action.nargs == argparse.ONE_OR_MORE:
        return Shape.LIST
    return Shape.JSON if action.type is json_argument else Shape.VALUE


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise ConfigError(f"must be true or false, got {brief(text)}")
    return _TRUTHS[text.lower()]


def _only_one(texts: Sequence[str], what: str) -> str:
    first, *others = dict.fromkeys(texts)
    if others:
        raise ConfigError(f"unexpected argument {brief(others[0])}: the {what} is already {brief(first)}")
    return first


def _settle_model(positionals: list[str], given: dict[str, _Setting]) -> None:
    if named := positionals + (given["model"].texts if "model" in given else []):
        given["model"] = _Setting(Shape.VALUE, [_only_one(named, "model")])


def _overlay(from_file: dict[str, _Setting], typed: dict[str, _Setting]) -> dict[str, _Setting]:
    """A typed value replaces the file's whole; typed dotted keys change only themselves."""
    merged = from_file | typed
    for name in from_file.keys() & typed.keys():
        if not typed[name].texts:
            below = from_file[name]
            merged[name] = _Setting(below.shape, below.texts, below.keys + typed[name].keys)
    return merged


def _with_keys(setting: _Setting) -> Any:
    root = read_json(setting.texts[-1]) if setting.texts else {}
    for keys, value in setting.keys:
        set_key(root, keys, value)
    return root


def _canonical_words(action: argparse.Action, setting: _Setting) -> list[str]:
    flag, *negative = _long_flags(action)
    if setting.shape is Shape.SWITCH:
        return [flag] if _truth(setting.texts[-1]) else negative
    texts = [json.dumps(_with_keys(setting))] if setting.keys else setting.texts
    return [f"{flag}={text}" for text in texts]


def _plain_value(setting: _Setting) -> Any:
    """The value as the keyword of the same name would hold it."""
    if setting.keys:
        return _with_keys(setting)
    return setting.texts if setting.shape is Shape.LIST else json_or_text(setting.texts[-1])


@contextmanager
def _blaming(source: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None
