"""A simulated vLLM that needs no GPU and no weights. It imitates vLLM's protocol and timing."""
