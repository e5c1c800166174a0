"""Where a model's files are, and fetching them: the only call that the pool makes to the outside."""
