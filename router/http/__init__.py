"""The HTTP server's side of a request: listening, client connections and writing responses."""
