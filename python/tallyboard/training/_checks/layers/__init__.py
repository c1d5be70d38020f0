"""Judges each layer against its own history, at every step whose tensors are measured."""
