"""The data plane: one process that admits requests and relays tokens. It stores nothing.

request/handler.py follows one request from start to end. An overload 429 is decided in admission/controller.py, and a
quota 429 in tenants/tenant.py. errors.py words both.
"""
