"""`pool selftest`. It runs in the command's own process, so that its load cannot hold up the control plane."""
