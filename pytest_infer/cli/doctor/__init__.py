"""`pytest-infer doctor`: which backends work here, and what would disturb timing."""
