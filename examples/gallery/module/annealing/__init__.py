"""A package that is run with `python -m`, and prints lines of JSON: simulated annealing on a bumpy line."""
