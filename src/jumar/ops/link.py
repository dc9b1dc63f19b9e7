"""How rows pass from one stage of a pipeline to the next."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Link:
    """One end of a connection between two ranks, of which the first sends and the second receives.

    Without a process group it is a placeholder, for laying out a model that never runs.
    """

    def __init__(self, process_group: Any = None, device: torch.device | None = None) -> None:
        self._group = process_group
        self._in_flight: deque[list[tuple[Any, Tensor]]] = deque()
        if process_group is not None:
            # NCCL connects at the first message, which needs the rendezvous store and takes memory.
            hello = [torch.zeros(1, device=device)]
            if process_group.rank() == 0:
                self.send(hello, ahead=0)
            else:
                self.receive(hello)

    def send(self, tensors: Sequence[Tensor], ahead: int) -> None:
        """Send copies of the tensors. It blocks only while more than `ahead` sends may be in flight."""
        copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        self._in_flight.append([(self._group.send([copy], 1, tag), copy) for tag, copy in enumerate(copies)])
        while len(self._in_flight) > ahead:
            for work, _ in self._in_flight.popleft():
                work.wait()

    def receive(self, tensors: Sequence[Tensor]) -> None:
        """Fill contiguous tensors of the shapes sent. On an accelerator, the device waits and not the host."""
        for work in [self._group.recv([tensor], 0, tag) for tag, tensor in enumerate(tensors)]:
            work.wait()
