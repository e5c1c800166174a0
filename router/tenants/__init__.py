"""API keys: a worker checks a request's key in auth.py, and the authority enforces that key's limits in quota.py."""
