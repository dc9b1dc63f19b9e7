"""OpenAI's protocol, with vLLM's extensions of it: the bodies of requests, the routes and their answers."""
