"""The folder that this process started in, as far as it can be known: the one where it imported tunequeue."""

import os

try:
    DIRECTORY = os.getcwd()
except OSError:  # it has been deleted
    DIRECTORY = "/"
