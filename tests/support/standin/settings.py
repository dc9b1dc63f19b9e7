"""Which chip and software the stand-in poses as, and how they misbehave. Children inherit it as JUMAR_NPU."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tests.support.sim import settings as sim

VARIABLE = "JUMAR_NPU"
SITE = Path(__file__).parent / "site"
"""On `sys.path`, this folder makes `import torch_npu` work."""


class Chip(NamedTuple):
    name: str
    soc_version: int
    streams: int


CHIPS = {
    "a2": Chip("Ascend910B3", 223, 1984),
    "a3": Chip("Ascend910_9382", 253, 1984),
    "310p": Chip("Ascend310P3", 202, 1024),
}


@dataclass(frozen=True)
class Settings(sim.Settings):
    """Of the inherited fields, `can_capture`, `streams`, `fault`, `fault_at`, `asynchronous`, `queues_operators`
    and `journal` apply, and `hidden_read` names an operator of torch_npu."""

    chip: str = "a2"
    devices: int = 2
    memory: int = 256 << 20
    """Bytes a device. They are real, so there are few."""
    cann: str = "9.1.0"
    driver: str = "26.0.RC1"
    can_update: bool = True
    """False: task groups print the warning for 207000 and do nothing, so lengths stay frozen."""
    nnal: bool = True
    """False: the ATB operators exist, and raise OSError."""
    stream_error: int = 207008
    """The code for running out of streams, which some drivers give as 207005."""
    failing: dict[str, int] = field(default_factory=dict)
    """Operators that fail, each with its error code."""
    calls: str | None = None
    """A file to which each distinct call of an operator is appended. `registry.read_calls` reads it."""

    @classmethod
    def from_environment(cls):
        return cls(**json.loads(os.environ.get(VARIABLE, "{}")))
