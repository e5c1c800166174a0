"""Ray Serve keeps one engine running for each replica. It carries no tokens, and only this package imports Ray."""
