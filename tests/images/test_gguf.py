"""The GGUF file of a model with a vision tower, which holds only the language model."""

import pytest
import torch

from jumar import LLM, RequestError
from tests.support import gguf_files
from tests.support.images import PROMPTS, SCORED, Oracle, save_vl


@pytest.mark.parametrize(
    ("model_type", "architecture", "tied"),
    [("qwen2_5_vl", "qwen2vl", False), ("qwen3_vl", "qwen3vl", True), ("qwen3_vl_moe", "qwen3vlmoe", False)],
)
def test_it_runs_on_text_and_refuses_images(tmp_path, caplog, model_type, architecture, tied):
    oracle, text = Oracle(save_vl(tmp_path, model_type, tied=tied)), torch.nn.Module()
    text.model, text.lm_head = oracle.model.model.language_model, oracle.model.lm_head
    text.config = type(text.model.config).from_dict(text.model.config.to_dict())
    text.config.model_type, text.config.tie_word_embeddings = architecture, tied

    def describe(writer, tensors):
        writer.add_rope_dimension_sections([*text.config.rope_parameters["mrope_section"], 0])
        if model_type.startswith("qwen3"):
            writer.add_num_deepstack_layers(2)

    path = gguf_files.write(tmp_path / "m.gguf", text, edit=describe)
    with LLM(str(path), tokenizer=str(tmp_path)) as llm:
        oracle.assert_parity(PROMPTS[2:], llm.generate(PROMPTS[2:], SCORED, use_tqdm=False))
        with pytest.raises(RequestError, match="GGUF model takes only text"):
            llm.generate(PROMPTS[0])
    assert "ignoring" not in caplog.text
