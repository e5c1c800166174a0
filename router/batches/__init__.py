"""OpenAI's Files and Batch APIs, outside the request path.

Three kinds of process share one folder, through store.py:

- The workers take uploads, and create and cancel batches (router/api/files.py and batches.py).
- The batch runner validates each file, and sends its lines through admission as a worker would (runner.py).
- The control plane starts the runner while there are batches, bills their lines, and deletes expired files.

A line's result, its charge and its removal from the lines still to run are one transaction. So whatever crashes, the
line either has all three or is run again.
"""
