"""Keeps a sequence from the scheduler until the workers have compiled its grammar, so that no step waits."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

from jumar.engine.messages import SequenceRequest

_COMPILED_AT_ONCE = 8


class GrammarGate:
    def __init__(self, most_in_use: int) -> None:
        self._most_in_use = most_in_use
        """Workers keep only so many, so a long queue of different grammars is compiled as it advances."""
        self._held: dict[str, dict[int, SequenceRequest]] = {}
        self._grammar_of: dict[int, str] = {}  # for those that are held, and those let through
        self._in_use: Counter[str] = Counter()
        self.busy = False
        """Whether any unfinished sequence has a grammar. Every step asks, so it is no property."""

    @property
    def holding(self) -> int:
        return sum(map(len, self._held.values()))

    def holds(self, request: SequenceRequest, grammar: str) -> bool:
        """Note a new sequence, and tell whether it must wait. If so, `open` will give it back."""
        self.busy = True
        self._grammar_of[request.seq_id] = grammar
        if grammar in self._in_use:
            self._in_use[grammar] += 1
            return False
        self._held.setdefault(grammar, {})[request.seq_id] = request
        return True

    def awaited(self) -> list[str]:
        """The grammars that the workers should compile next."""
        room = min(_COMPILED_AT_ONCE, max(0, self._most_in_use - len(self._in_use)))
        return list(islice(self._held, room))

    def open(self, grammars: Iterable[str]) -> list[SequenceRequest]:
        """Release the sequences that waited for these grammars, which are now compiled."""
        passed: list[SequenceRequest] = []
        for grammar in grammars:
            if held := self._held.pop(grammar, None):
                self._in_use[grammar] += len(held)
                passed += held.values()
        return passed

    def forget(self, seq_id: int) -> None:
        """Drop a sequence that has finished, or was aborted."""
        grammar = self._grammar_of.pop(seq_id, None)
        self.busy = bool(self._grammar_of)
        if grammar is None:
            return
        if held := self._held.get(grammar):
            del held[seq_id]
            if not held:
                del self._held[grammar]
        elif self._in_use[grammar] > 1:
            self._in_use[grammar] -= 1
        else:
            del self._in_use[grammar]
