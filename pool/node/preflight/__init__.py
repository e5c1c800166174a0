"""Whether cards, and the fabric between them, can be trusted: gather evidence, then judge it."""
