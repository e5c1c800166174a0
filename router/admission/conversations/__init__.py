"""Conversations: which requests belong together, which will come back, and the room that is held for them."""
