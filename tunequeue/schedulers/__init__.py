"""What decides which trials start, pause, go on and stop."""
