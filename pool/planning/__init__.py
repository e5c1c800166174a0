"""Capacity planning for `pool fit` and `pool plan`: how many GPUs a model and its jobs need."""
