"""Qwen3 with a fault that keeps it from being captured whole. In eager execution, each gives Qwen3's answers."""

import torch
from torch import Tensor, nn

from jumar.layers import GatedMLP
from jumar.models.qwen3 import Qwen3ForCausalLM
from jumar.ops.backend import backend_of


class _Counting(GatedMLP):
    def forward(self, x: Tensor) -> Tensor:
        torch.bincount(x[:, :4].argmax(-1), minlength=4)
        return super().forward(x)


class _Waiting(GatedMLP):
    """Waits for the device where no audit sees it, as a vendor's library may. That breaks a real capture."""

    def forward(self, x: Tensor) -> Tensor:
        if x.device.type != "cpu":
            backend_of(x.device).load_runtime().synchronize()
        else:
            from jumar.backends.cpu.launcher import current_recording

            if current_recording.get():
                raise RuntimeError("a CPU has nothing to wait for, so this stands for the driver's refusal")
        return super().forward(x)


class WithBincount(Qwen3ForCausalLM):
    def build_mlp(self, index: int) -> nn.Module:
        return _Counting(self.context, self.hidden_size, self.config.size("intermediate_size"))


class WithHiddenWait(Qwen3ForCausalLM):
    def build_mlp(self, index: int) -> nn.Module:
        return _Waiting(self.context, self.hidden_size, self.config.size("intermediate_size"))
