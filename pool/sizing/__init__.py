"""Estimates how large a model is, and whether it fits a GPU."""
