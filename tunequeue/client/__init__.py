"""What runs in the user's script: studies, runs, and waiting for them."""
