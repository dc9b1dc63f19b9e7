"""What the self-test found, in a form that can be made public as it is."""

import getpass
import json
import math
import os
import re
import socket
from contextlib import suppress
from dataclasses import asdict, dataclass, field

_LONGEST_DETAIL = 1000
_PATH = re.compile(r"""(?<![\w>])(?:<path>|~)?(?:/[^\s/:,;'"()]+)+/?(?<!\.)""")
_SOURCE_FILE = re.compile(r"/[\w.-]+\.(py|cpp|cc|cu|h|so)$")


def _shorten_path(path: re.Match[str]) -> str:
    source = _SOURCE_FILE.search(path[0])
    return "<path>" + (source[0] if source else "")


def publishable(text: str) -> str:
    """One line of limited length, without folders or the names of the user and the host."""
    home = os.path.expanduser("~").rstrip("/")
    text = re.sub(rf"{re.escape(home)}\b", "<path>", text) if home else text  # which may hold spaces
    text = _PATH.sub(_shorten_path, " ".join(text.split()))
    names = {socket.gethostname(): "<host>"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for name, placeholder in names.items():
        text = re.sub(rf"(?<![\w<]){re.escape(name)}(?![\w>])", placeholder, text) if name else text
    return text if len(text) <= _LONGEST_DETAIL else f"{text[:_LONGEST_DETAIL]}..."


@dataclass
class CheckResult:
    name: str
    passed: bool
    detail: str
    error: float | None = None
    """The largest relative difference; None if nothing was compared, or the difference has no size."""
    bound: float | None = None

    def __post_init__(self) -> None:
        self.detail = publishable(self.detail)

    @classmethod
    def within(cls, name: str, error: float, bound: float) -> "CheckResult":
        if math.isinf(error):
            return cls(name, False, "a NaN, or a shape, an integer or a zero that differs", None, bound)
        return cls(name, error <= bound, f"off by {error:.1e}, at most {bound:.1e}", error, bound)


@dataclass
class SelfTestReport:
    environment: dict[str, str]
    results: list[CheckResult] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.results)

    def as_json(self) -> str:
        return json.dumps({"passed": self.passed, **asdict(self)}, indent=2)

    def as_text(self) -> str:
        width, failed = max(len(r.name) for r in self.results), sum(not r.passed for r in self.results)
        count = len(self.results)
        conclusion = f"{failed} of {count} checks failed" if failed else f"All {count} checks passed"
        return "\n".join(
            [
                *(f"{label:<7} {text}" for label, text in self.environment.items()),
                "",
                *(f"{'ok' if r.passed else 'FAILED':<7} {r.name:<{width}}  {r.detail}" for r in self.results),
                "",
                f"{conclusion} in {self.seconds:.0f} s.",
            ]
        )
