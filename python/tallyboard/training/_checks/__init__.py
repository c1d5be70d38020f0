"""Checks take snapshots and give findings. They know no tensors."""
