"""Reads what an engine answers: its outcome and usage, and the bytes that the client should get."""
