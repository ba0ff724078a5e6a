"""The daemon on each host. It imports neither Optuna, nor torch, nor any code of the user's."""
