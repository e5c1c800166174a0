"""Finds GPUs, reads their health, and pins a process to them."""
