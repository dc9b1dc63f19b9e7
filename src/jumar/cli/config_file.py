"""The YAML file of `--config`, read into the text that a command line would give each flag.

Values are taken from YAML's syntax tree as they were written. Its own typing would turn the revision
`1.10` into 1.1 and the key `0123` into 83, and no tag gets to construct an object.
"""

import json
import os
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from jumar.cli.flags import MAX_DEPTH, TOO_DEEP, json_or_text
from jumar.errors import ConfigError

MAX_BYTES = 256 * 1024
_NULL, _BOOL = "tag:yaml.org,2002:null", "tag:yaml.org,2002:bool"


def read_config_file(path: str) -> dict[str, str | list[str] | None]:
    """Each flag's text, or its list of texts. A nested map is given as JSON."""
    root = _syntax_tree(_content(path))
    if root is None or root.tag == _NULL:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError("must map flags to values, as in `max-model-len: 8192`")
    _check_expansion(root)
    return {key: _texts(node) for key, node in _entries(root).items()}


def _content(path: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise ConfigError(f"larger than {MAX_BYTES // 1024} KiB")
    return content


def _syntax_tree(content: bytes) -> yaml.Node | None:
    try:
        return yaml.compose(content, yaml.SafeLoader)
    except RecursionError:
        raise ConfigError(TOO_DEEP) from None
    except yaml.MarkedYAMLError as error:
        raise _invalid(error) from None
    except (yaml.YAMLError, ValueError, OverflowError):  # the last two are for an escape beyond Unicode
        raise ConfigError("holds a character that YAML cannot read; save it as UTF-8 text") from None


def _invalid(error: yaml.MarkedYAMLError) -> ConfigError:
    """The error for invalid YAML. It leaves out the parser's text, which could quote an API key."""
    line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
    return ConfigError(f"not valid YAML{line}: {', '.join(filter(None, (error.context, error.problem)))}")


def _check_expansion(root: yaml.Node) -> None:
    """Refuse a small file whose aliases expand to a huge or an endless one."""
    size = 0
    pending = [(root, 0)]
    while pending:
        node, depth = pending.pop()
        size += len(node.value)  # a scalar's characters, or a collection's members
        if size > MAX_BYTES:
            raise ConfigError(f"its aliases expand to more than {MAX_BYTES // 1024} KiB")
        if depth > MAX_DEPTH:
            raise ConfigError(TOO_DEEP)
        if isinstance(node, yaml.MappingNode):
            pending += [(child, depth + 1) for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]


def _entries(mapping: yaml.MappingNode) -> dict[str, yaml.Node]:
    try:
        SafeConstructor().flatten_mapping(mapping)  # resolves `<<: *anchor`
    except yaml.MarkedYAMLError as error:
        raise _invalid(error) from None
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise ConfigError(f"the key at line {key.start_mark.line + 1} is not a name")
    return {key.value: node for key, node in mapping.value}


def _texts(node: yaml.Node) -> str | list[str] | None:
    if node.tag == _NULL:
        return None
    return [_text(item) for item in node.value] if isinstance(node, yaml.SequenceNode) else _text(node)


def _text(node: yaml.Node) -> str:
    return node.value if isinstance(node, yaml.ScalarNode) else json.dumps(_data(node))


def _data(node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {key: _data(item) for key, item in _entries(node).items()}
    if not isinstance(node, yaml.ScalarNode):
        return [_data(item) for item in node.value]
    if node.tag == _NULL:
        return None
    if node.tag == _BOOL:
        return SafeConstructor.bool_values.get(node.value.lower(), node.value)
    is_quoted = node.style is not None
    return node.value if is_quoted else json_or_text(node.value)
