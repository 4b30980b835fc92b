"""Worker processes: the fork server, the pool, and the memory that they share with the loader."""
