"""Jumar: an LLM inference and serving engine with vLLM's interface."""
