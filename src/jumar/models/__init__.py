"""The built-in architectures, one short file each."""

_BUILTIN = {
    "BertModel": "bert",
    "DeepseekV2ForCausalLM": "deepseek",
    "DeepseekV3ForCausalLM": "deepseek",
    "DistilBertModel": "bert",
    "Gemma2ForCausalLM": "gemma2",
    "Gemma3ForCausalLM": "gemma3",
    "Gemma4ForCausalLM": "gemma4",
    "GptOssForCausalLM": "gpt_oss",
    "Glm4MoeForCausalLM": "glm4_moe",
    "GraniteMoeForCausalLM": "granite_moe",
    "Lfm2ForCausalLM": "lfm2",
    "LlamaForCausalLM": "llama",
    "Ministral3ForCausalLM": "mistral",
    "MinistralForCausalLM": "mistral",
    "MistralForCausalLM": "mistral",
    "MixtralForCausalLM": "mixtral",
    "Phi3ForCausalLM": "phi3",
    "MPNetModel": "mpnet",
    "ModernBertModel": "modernbert",
    "NomicBertModel": "nomic_bert",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen2VLForConditionalGeneration": "qwen2_vl",
    "Qwen2_5_VLForConditionalGeneration": "qwen2_5_vl",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "Qwen3VLForConditionalGeneration": "qwen3_vl",
    "Qwen3VLMoeForConditionalGeneration": "qwen3_vl",
    "Qwen3NextForCausalLM": "qwen3_5",
    "Qwen3_5ForCausalLM": "qwen3_5",
    "Qwen3_5ForConditionalGeneration": "qwen3_vl",
    "Qwen3_5MoeForCausalLM": "qwen3_5",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_vl",
}


def register_builtin_models() -> None:
    from jumar.models.registry import ModelRegistry

    for architecture, module in _BUILTIN.items():
        ModelRegistry.register_model(architecture, f"{__name__}.{module}:{architecture}")


def is_builtin(model_class: type) -> bool:
    return model_class.__module__ == f"{__name__}.{_BUILTIN.get(model_class.__name__)}"
