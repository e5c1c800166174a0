"""What admission knows about one replica: its requests, its progress and its caches."""
