"""How rows pass from one stage of a pipeline to the next."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Link:
    """One end of a connection between two ranks, of which the first sends and the second receives.

    Without a process group it poses as one, to lay out a model that never runs.
    """

    def __init__(self, process_group: Any = None, device: torch.device | None = None) -> None:
        self._group = process_group
        self._unconfirmed: deque[list[tuple[Any, Tensor]]] = deque()
        if process_group is not None:
            # NCCL connects at the first message, which needs the meeting place and takes memory.
            hello = [torch.zeros(1, device=device)]
            if process_group.rank() == 0:
                self.send(hello, ahead=0)
            else:
                self.receive(hello)

    def send(self, tensors: Sequence[Tensor], ahead: int) -> None:
        """The tensors may be overwritten at once. It waits only if more than `ahead` sends may be on their way."""
        copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        self._unconfirmed.append(
            [(self._group.send([copy], 1, tag), copy) for tag, copy in enumerate(copies)]
        )
        while len(self._unconfirmed) > ahead:
            for work, _ in self._unconfirmed.popleft():
                work.wait()

    def receive(self, tensors: Sequence[Tensor]) -> None:
        """Into contiguous tensors of the shapes that were sent. An accelerator waits, and its host does not."""
        for work in [self._group.recv([tensor], 0, tag) for tag, tensor in enumerate(tensors)]:
            work.wait()
