"""Reads a command's words in one pass, in every spelling that vLLM takes. argparse cannot read those."""

import json
import re
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, field
from typing import Any, NamedTuple

from jumar.cli.flags import (
    ENGINE_FLAGS,
    MAX_DEPTH,
    TOO_DEEP,
    Flag,
    check_depth,
    flag_for,
    json_or_text,
    read_json,
)
from jumar.config.declarations import brief, suggestion
from jumar.config.environment import note_variables_without_effect
from jumar.config.vllm_flags import ALIASES, SHAPES, Shape, screen
from jumar.errors import ConfigError
from jumar.logs import log

# Other words that start with a dash, such as "-3" and "- a list item", are values.
_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=.*)?", re.DOTALL)
_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def starts_an_engine(flags: Sequence[Flag]) -> bool:
    """Whether the command takes a MODEL, a --config file and vLLM's other flags."""
    return all(flag in flags for flag in ENGINE_FLAGS)


def read_arguments(flags: Sequence[Flag], words: Sequence[str]) -> Namespace:
    """The value of each of a command's flags that is given or has a default. Raises `ConfigError`."""
    if not starts_an_engine(flags):
        reader = _WordReader(flags, {})
        positionals, given = reader.read_words(words)
        if positionals:
            raise ConfigError(f"unknown argument {positionals[0]}")
        return _arguments(flags, given)

    reader = _WordReader(flags, SHAPES | {"config": Shape.VALUE})
    positionals, given = reader.read_words(words)
    if models := positionals + (given["model"].texts if "model" in given else []):
        given["model"] = _Setting(Shape.VALUE, [_only_one(models, "model")])
    if config := given.pop("config", None):
        given = _overlay(reader.read_file(_only_one(config.texts, "--config file")), given)
    if "model" not in given:
        given["model"] = _Setting(Shape.VALUE, [reader.recover_model(given)])

    foreign = {name: _plain_value(name, given[name]) for name in given if name not in reader.own}
    warnings = screen(foreign, flag_for)
    args = _arguments(flags, given)
    for warning in warnings:
        log.warning("%s", warning)
    note_variables_without_effect()
    return args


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


class _WordReader:
    """Sorts words by flag. Where a command's own flag has the name of a foreign one, it is the command's."""

    def __init__(self, flags: Sequence[Flag], foreign: dict[str, Shape]) -> None:
        self.own = {flag.name: flag for flag in flags}
        self._shapes = foreign | {"help": Shape.SWITCH} | {flag.name: flag.shape for flag in flags}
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
        with _errors_prefixed(f"--config {path}"):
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
        if len(self._long_lists) > 1 or name in self.own or name == "api_key":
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
            known = [*map(flag_for, self._shapes), *(a for a in ALIASES if ALIASES[a] in self._shapes)]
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
        with _errors_prefixed(flag_for(name)):
            if name == "compilation_config" and not keys and texts[0].isdecimal():
                keys = ["level"]  # so that -O3 joins the other keys
            if keys:
                setting.keys.append((keys, json_or_text(texts[0])))
            elif setting.shape is Shape.SWITCH:
                setting.texts.append(json.dumps(_truth(texts[0]) != negated))
            else:
                setting.texts += texts

    def _may_repeat(self, name: str) -> bool:
        return self.own[name].repeats if name in self.own else self._shapes[name] in (Shape.LIST, Shape.VALUE)


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise ConfigError(f"must be true or false, got {brief(text)}")
    return _TRUTHS[text.lower()]


def _only_one(texts: Sequence[str], what: str) -> str:
    first, *others = dict.fromkeys(texts)
    if others:
        raise ConfigError(f"unexpected argument {brief(others[0])}: the {what} is already {brief(first)}")
    return first


def _overlay(from_file: dict[str, _Setting], typed: dict[str, _Setting]) -> dict[str, _Setting]:
    """A typed value replaces the file's whole; typed dotted keys change only themselves."""
    merged = from_file | typed
    for name in from_file.keys() & typed.keys():
        if not typed[name].texts:
            below = from_file[name]
            merged[name] = _Setting(below.shape, below.texts, below.keys + typed[name].keys)
    return merged


def _arguments(flags: Sequence[Flag], given: dict[str, _Setting]) -> Namespace:
    args = Namespace()
    for flag in flags:
        if flag.name in given:
            setattr(args, flag.name, _own_value(flag, given[flag.name]))
        elif flag.required:
            raise ConfigError(f"the following arguments are required: {flag_for(flag.name)}")
        elif flag.default is not MISSING:
            setattr(args, flag.name, flag.default)
    return args


def _own_value(flag: Flag, setting: _Setting) -> Any:
    if setting.keys or flag.shape is Shape.SWITCH:
        return _plain_value(flag.name, setting)
    values = []
    with _errors_prefixed(f"argument {flag_for(flag.name)}"):
        for text in setting.texts:
            try:
                values.append(flag.read(text))
            except ConfigError:
                raise
            except ValueError:
                raise ConfigError(f"invalid {flag.read.__name__} value: {text!r}") from None
    return values if flag.repeats else values[-1]


def _plain_value(name: str, setting: _Setting) -> Any:
    """The value as far as the flag's shape tells its type."""
    with _errors_prefixed(flag_for(name)):
        if not setting.keys:
            return setting.texts if setting.shape is Shape.LIST else json_or_text(setting.texts[-1])
        root = read_json(setting.texts[-1]) if setting.texts else {}
        for keys, value in setting.keys:
            _set_key(root, keys, value)
        check_depth(root)
        return root


def _set_key(root: Any, keys: Sequence[str], value: Any) -> None:
    """Set `root[a][b]` for the keys of `--flag.a.b`. A last key that ends in + extends a list."""
    if len(keys) > MAX_DEPTH:
        raise ConfigError(TOO_DEEP)
    if not isinstance(root, dict):
        raise ConfigError(f"cannot set the key {keys[0]} in a value that is not a JSON object")
    key, *deeper = keys
    if not key.removesuffix("+"):
        raise ConfigError("a dotted key is empty")
    if deeper:
        _set_key(root.setdefault(key, {}), deeper, value)
    elif key.endswith("+"):
        items = root.setdefault(key.removesuffix("+"), [])
        if not isinstance(items, list):
            raise ConfigError(f"{key} adds to a value that is not a list")
        if isinstance(value, str):
            value = [json_or_text(item) for item in value.split(",")]
        items += value if isinstance(value, list) else [value]
    else:
        root[key] = value


@contextmanager
def _errors_prefixed(source: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None
