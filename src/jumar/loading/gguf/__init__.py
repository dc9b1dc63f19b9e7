"""GGUF files, presented as the config, tokenizer and tensors that transformers would have saved.

Only `checkpoint.py` imports torch. The block types are a weight format, in `jumar.quantization.gguf`.
"""
