"""Auto: successive halving that pauses trials, learns when to judge them, and plans for the end of its budget."""
