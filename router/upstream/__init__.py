"""Moves answers from engines' sockets to clients' sockets. The cost is system calls, so the aim is to make few."""
