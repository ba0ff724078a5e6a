"""Population-based training against fixed settings."""
