"""The one place that judges a pool. `pool.py` builds on `models.py` and `replicas.py`, and `cures.py` gives advice."""
