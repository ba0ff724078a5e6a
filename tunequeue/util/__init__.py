"""Helpers that know nothing of studies or pools."""
