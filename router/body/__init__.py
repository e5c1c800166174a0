"""Request bodies: read within size limits and split into top-level fields, whose values are never re-encoded."""
