"""What a browser shows: the report, the Optuna dashboard with its mends, and the pages of the pool."""
