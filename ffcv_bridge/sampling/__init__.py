"""Which samples an epoch has, and in what order: shuffling, shards, keys and resuming."""
