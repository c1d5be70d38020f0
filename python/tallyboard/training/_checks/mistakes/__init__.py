"""The checks for mistakes in a training program. `facts.py` has all that they are shown."""
