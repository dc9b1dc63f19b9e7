"""A stage's step. It reads the stage before it from fixed buffers, so its graphs hold no message."""

import torch
from torch import Tensor

from jumar.models.decoder import CausalLM
from jumar.models.pipeline import decoder_of
from jumar.worker.buffers import StepInputs
from jumar.worker.step import PoolingStep, Step, StepOutputs


class _StageStep(Step):
    def __init__(self, model: CausalLM) -> None:
        super().__init__(model)
        self._decoder = decoder_of(model)

    def _run_layers(self, inputs: StepInputs) -> tuple[Tensor, Tensor]:
        x, residual = inputs.received or (self._feed(self.model, inputs), None)
        return self._decoder.run_layers(x, residual, inputs.batch)


class EarlyStep(_StageStep):
    """Ends with the last block's output and the residual apart, since the next stage's first norm adds them."""

    _nothing = torch.empty(0, device="cpu")

    def __call__(self, inputs: StepInputs) -> StepOutputs:
        with self.live_rows(inputs):
            x, residual = self._run_layers(inputs)
        return StepOutputs(x, self._nothing, self._nothing, residual)


class LastStep(_StageStep):
    def _hidden_states(self, inputs: StepInputs) -> Tensor:
        return self._decoder.norm(*self._run_layers(inputs))[0]


class LastPoolingStep(LastStep, PoolingStep):
    pass
