"""All that touches Redis, and the other places where large things lie."""
