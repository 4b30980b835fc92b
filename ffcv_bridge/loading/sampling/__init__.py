"""Chooses the samples of each epoch and their order: shuffling, sharding, keys and resuming."""
