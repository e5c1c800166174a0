"""A worker's process and its main loop. The packages beside this one do its work on each request."""
