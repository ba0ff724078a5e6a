"""The process that has a run's libraries imported and forks its trials, and the worker's side of it."""
