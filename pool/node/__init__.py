"""Everything that touches the host: processes, logs, hardware, preflight checks and model weights."""
