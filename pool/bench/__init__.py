"""`pool bench`: builds workloads, runs them live or in virtual time, and summarizes the results."""
