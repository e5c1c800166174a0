"""The API dialects: where each API keeps its prompt, first token, usage and errors. Nothing here does I/O."""
