"""Relays answers from engines' sockets to clients' sockets. System calls dominate the cost, so it makes few of them."""
