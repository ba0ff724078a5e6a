"""What runs in a run's template process, and in the trial processes that it forks."""
