"""The nouns of the control plane, with no I/O: GPUs, replicas, the desired state and the status."""
