"""Models, precisions, datasets and the cache."""
