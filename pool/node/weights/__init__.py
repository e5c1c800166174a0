"""Finds and downloads model files. These are the only calls that the pool makes to the internet."""
