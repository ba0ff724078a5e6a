"""The user's project. It is copied into the arena, and its modules import each other by their bare names."""
