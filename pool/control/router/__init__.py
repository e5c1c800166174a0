"""The control plane's end of the router: it keeps the authority and the workers running, and takes their reports."""
