"""Text in, text out: what happens to a request before and after the engine."""
