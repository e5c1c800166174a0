"""Continues a stream of plain text on another replica, as one response.

draft.py reads what the client has, ways.py builds the requests that may continue it, and splice.py joins the new
engine's events to the old.
"""
