"""The one place that judges a pool: `models.py` judges each model, `pool.py` the whole, and `cures.py` gives advice."""
