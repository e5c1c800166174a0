"""The life of one inference request, from its first byte to its record."""
