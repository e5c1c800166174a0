"""Finds and downloads model files. The Hub is the only host that the pool calls without being given its address."""
