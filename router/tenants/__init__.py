"""API keys: auth.py checks a request's key, and tenant.py enforces that key's rate limits and budget."""
