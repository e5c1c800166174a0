"""What operators reach: the admin API, and the status, metrics and dashboard."""
