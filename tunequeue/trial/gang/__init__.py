"""A trial of several processes."""
