"""All that subclasses or imitates Optuna. A trial's `suggest_float` starts in in_trial.py."""
