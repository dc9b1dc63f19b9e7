"""Fixes the commits of an engine's model, tokenizer and draft model, once for all of its processes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from typing import TypeVar

from jumar.config.options import EngineOptions
from jumar.errors import JumarError
from jumar.loading.hub import open_repository
from jumar.loading.repository import Hub, ResolvedRevision, RevisionLookup

T = TypeVar("T")


def resolve_revisions(options: EngineOptions) -> EngineOptions:
    """The same options, with revisions that name the same files in every process and at any later time."""
    return _with_revisions(options, _results(_start_lookups(options)))


@contextmanager
def on_latest_revisions(
    options: EngineOptions, begin: Callable[[EngineOptions], AbstractContextManager[T]]
) -> Iterator[T]:
    """Enters `begin(resolve_revisions(options))` without waiting for the hub first.

    It begins on the cached commits while the hub is asked. If a branch has moved, it exits and begins again.
    """
    lookups = _start_lookups(options)
    presumed = {role: lookup.presumed for role, lookup in lookups.items() if lookup.presumed}
    latest = cache(lambda: _results(lookups))

    def confirmed() -> bool:
        return all(latest()[role].version == cached.version for role, cached in presumed.items())

    if len(presumed) == len(lookups):
        with ExitStack() as attempt:
            try:
                begun = attempt.enter_context(begin(_with_revisions(options, presumed)))
            except JumarError:
                if confirmed():
                    raise
            if confirmed():
                yield begun
                return
    with begin(_with_revisions(options, latest())) as begun:
        yield begun


def _start_lookups(options: EngineOptions) -> dict[str, RevisionLookup]:
    """Start a lookup for each role on a hub: model, tokenizer, draft. Those of the same revision share one."""
    wanted = {"model": (options.model, options.revision)}
    if (options.tokenizer or options.tokenizer_revision) and not options.skip_tokenizer_init:
        name = options.tokenizer or options.model
        wanted["tokenizer"] = (
            name,
            options.tokenizer_revision or (options.revision if name == options.model else None),
        )
    if (draft := options.speculation) and draft.model:
        wanted["draft"] = draft.model, draft.revision
    started: dict[tuple[str, str], RevisionLookup] = {}
    lookups = {}
    for role, (name, revision) in wanted.items():
        try:
            hub = open_repository(name, revision, options.download_dir)
        except JumarError:
            continue  # whatever loads it reports this, with the option's name
        if isinstance(hub, Hub):
            key = name, hub.revision
            lookups[role] = started[key] = started.get(key) or RevisionLookup(hub)
    return lookups


def _results(lookups: dict[str, RevisionLookup]) -> dict[str, ResolvedRevision]:
    result = cache(RevisionLookup.result)
    return {role: result(lookup) for role, lookup in lookups.items()}


def _with_revisions(options: EngineOptions, revisions: dict[str, ResolvedRevision]) -> EngineOptions:
    speculative_config = options.speculative_config
    if speculative_config and "draft" in revisions:
        speculative_config = speculative_config | {"revision": revisions["draft"]}
    return replace(
        options,
        revision=revisions.get("model", options.revision),
        tokenizer_revision=revisions.get("tokenizer", options.tokenizer_revision),
        speculative_config=speculative_config,
    )
