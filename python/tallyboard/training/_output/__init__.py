"""Outputs turn snapshots and findings into records. They know no tensors."""
