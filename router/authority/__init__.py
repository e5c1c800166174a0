"""The authority: the one process that decides admission, quotas and fair shares for all workers. It sees no token.

server.py is its main loop, and request.py follows one request through the messages that its worker sends.
"""
