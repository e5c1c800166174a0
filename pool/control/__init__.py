"""The control plane: operations change the desired state, and the reconciler makes the replicas follow it."""
