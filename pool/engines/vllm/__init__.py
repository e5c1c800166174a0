"""How the pool starts vLLM and asks about its health. The stub engine speaks the same protocol."""
