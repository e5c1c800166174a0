"""Reads and checks what an operator can set: models.toml, flags and environment variables."""
