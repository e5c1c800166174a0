"""The data plane: workers take the clients' connections and relay tokens, and one authority admits their requests.

request/handler.py follows one request through a worker, and authority/request.py follows it through the authority.
messages.py has what the two say to each other. The router stores nothing but the files of batches.
"""
