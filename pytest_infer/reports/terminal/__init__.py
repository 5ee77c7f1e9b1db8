"""The tables and notes at the end of a run."""
