"""Entry points: how back ends and models, the built-in ones too, make themselves known."""

import os
import pkgutil
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from jumar.errors import ConfigError

PLATFORM_GROUP = "jumar.platform_plugins"
GENERAL_GROUP = "jumar.general_plugins"


def import_object(target: str) -> Any:
    """The object named by "module:attribute"."""
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"Cannot import {target!r}: {error}. Is its package installed?") from error


def _is_builtin(entry: EntryPoint) -> bool:
    return entry.module.partition(".")[0] == "jumar"


@cache
def _installed(group: str, search_path: tuple[str, ...]) -> list[EntryPoint]:
    """The scan takes milliseconds, so it is repeated only when `sys.path` has changed."""
    return sorted(entry_points(group=group), key=lambda entry: (not _is_builtin(entry), entry.name))


def _allowed(group: str) -> list[EntryPoint]:
    """JUMAR_PLUGINS, or else VLLM_PLUGINS, lists the outside plugins to load. Unset means all."""
    listed = os.environ.get("JUMAR_PLUGINS", os.environ.get("VLLM_PLUGINS"))
    allowed = None if listed is None else {name.strip() for name in listed.split(",")}
    return [
        entry
        for entry in _installed(group, tuple(sys.path))
        if _is_builtin(entry) or allowed is None or entry.name in allowed
    ]


def load_plugins(group: str) -> dict[str, Callable[[], Any]]:
    """The group's functions by name, built-in ones first."""
    return {entry.name: partial(_call, entry) for entry in _allowed(group)}


def outside_plugins() -> list[str]:
    entries = (entry for group in (PLATFORM_GROUP, GENERAL_GROUP) for entry in _allowed(group))
    return [entry.name for entry in entries if not _is_builtin(entry)]


def platform_attributes(name: str) -> list[Any]:
    """What the platform plugins' modules define under this name, whether or not their devices are present."""
    modules = [_guarded(entry, partial(import_module, entry.module)) for entry in _allowed(PLATFORM_GROUP)]
    return [getattr(module, name) for module in modules if hasattr(module, name)]


def plannable_devices() -> dict[str, str]:
    """What platform plugins list in `PLANNABLE`: each a `PlannedDevice`, as "module:Class"."""
    return {name: target for listed in platform_attributes("PLANNABLE") for name, target in listed.items()}


def _call(entry: EntryPoint) -> Any:
    return _guarded(entry, lambda: entry.load()())


def _guarded(entry: EntryPoint, action: Callable[[], Any]) -> Any:
    """Run a plugin's code, and name the plugin in any error."""
    try:
        return action()
    except Exception as error:
        raise ConfigError(
            f"The plugin {entry.name!r} ({entry.value}) failed: {str(error).rstrip('.')}. "
            "Repair or uninstall it, or leave it out of JUMAR_PLUGINS."
        ) from error
