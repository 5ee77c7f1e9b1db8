"""Files on disk: the cache, a run's folder, atomic writes and users' text."""
