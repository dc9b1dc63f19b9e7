"""The OpenAI-compatible HTTP server. It never imports torch: the engine is another process."""
