"""Starts vLLM and checks its health. The stub engine speaks the same protocol."""
