"""A search under random faults, checked against a record that its trials keep outside Redis."""
