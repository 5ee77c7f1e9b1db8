"""Times the candidate and another build in turns, on fresh pairs of loads."""
