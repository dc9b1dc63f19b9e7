"""What a worker is told to run."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.layers import LayerContext
from jumar.loading.model_loader import empty_parameters, open_checkpoint
from jumar.loading.multimodal import flat_name
from jumar.loading.weights import Checkpoint
from jumar.models.conversions import Stage, convert_for_pooling, cut_to_stage
from jumar.models.decoder import CausalLM, DecoderConfig
from jumar.ops.backend import Backend
from jumar.ops.group import DeviceSlot, Group
from jumar.ops.operators import Operators

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

_ALONE = DeviceSlot()


@dataclass(frozen=True)
class WorkerSpec:
    options: EngineOptions
    model: ModelConfig
    model_class: type[CausalLM]
    backend: type[Backend]
    draft: "WorkerSpec | None" = None
    slot: DeviceSlot = _ALONE
    stages: tuple[Stage, ...] = ()
    """Empty unless there is a pipeline."""

    @property
    def stored_as(self) -> torch.dtype:
        return DTYPES.get(self.model.hf["dtype"] or self.model_class.default_dtype, torch.float32)

    def open_checkpoint(self, files: Iterable[Path]) -> Checkpoint:
        return open_checkpoint(files, self.model.tensor_name or flat_name)

    def untied(self) -> "WorkerSpec":
        """The same model with an output head of its own."""
        return replace(self, model=replace(self.model, hf=self.model.hf | {"tie_word_embeddings": False}))

    def build(self, ops: Operators, dtype: torch.dtype, group: Group, stage: Stage | None = None) -> CausalLM:
        """One rank's model, without weights."""
        context = LayerContext(
            ops,
            dtype,
            group,
            self.options.enable_expert_parallel,
            self.model.quantization,
            self.model.is_causal,
        )
        with empty_parameters():
            model = self.model_class(DecoderConfig(self.model.hf), context)
        if self.model.images and (stage is None or stage.is_first):
            model.add_tower(self.model.images)
        if self.model.pooling:
            convert_for_pooling(model, self.model.pooling)
        if stage:
            cut_to_stage(model, stage, with_head=not self.model.pooling)
        return model.eval()
