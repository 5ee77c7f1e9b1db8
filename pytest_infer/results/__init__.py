"""What a run produces, and the file that stores it."""
