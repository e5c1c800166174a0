"""Finding cards, reading their health, and confining a process to them."""
