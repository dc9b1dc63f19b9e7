"""What the simulated accelerator can do and how it misbehaves. Child processes inherit it as JUMAR_SIM."""

import json
import os
from dataclasses import asdict, dataclass

VARIABLE = "JUMAR_SIM"


@dataclass(frozen=True)
class Settings:
    can_capture: bool = True
    attention: str = "any"
    """The batches whose attention can be captured: any, decode or none."""
    host_lengths: str | None = None
    """Attention takes its lengths from the host, and capture freezes them. The back end may have that
    "refreshed" before each replay, leave it "undeclared", or read them so that it is "hidden" from the audit."""
    streams: int | None = None
    """How many graphs can exist at once."""
    declares_streams: bool = True
    fault: str | None = None
    """What the `fault_at`th capture of each process does: fail, crash or hang."""
    fault_at: int = 1
    hidden_read: str | None = None
    """The operator whose vendor kernel reads the device from the host: attention or silu_mul."""
    greedy_replays: bool = False
    """A captured sampler loses its noise, as when an operator's constant lay in memory that is reused."""
    tolerance: float = 0.0
    asynchronous: bool = False
    """Replays and non-blocking copies take effect as late as they may."""
    queues_operators: bool = False
    """With `asynchronous`, so do eager operators, and the host waits only where it reads."""
    memory: int = 1 << 30
    """Bytes. Only what is allocated is real."""
    devices: int = 1
    isolated: bool = True
    """False keeps the worker in the engine's process, where a new back end stands for a new process."""
    journal: str | None = None
    """A file that gets a line "pid event" whenever the device is opened or a capture fails."""

    @classmethod
    def from_environment(cls):
        return cls(**json.loads(os.environ.get(VARIABLE, "{}")))

    def encode(self):
        return json.dumps(asdict(self))
