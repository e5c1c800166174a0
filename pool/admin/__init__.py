"""What operators reach: the admin API on the Unix socket, and the status, metrics and dashboard on the ops port."""
