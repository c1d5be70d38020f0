"""The probes that gather facts for the checks for mistakes. `inspector.py` leads them."""
