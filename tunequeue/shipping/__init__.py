"""Packing a run's objective, source and settings, and unpacking them on a worker."""
