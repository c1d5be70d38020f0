"""Finds where two runs first differ. `compare.py` is the way in."""
