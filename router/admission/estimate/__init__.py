"""How admission learns and predicts the cost of work."""
