"""Makes the batches of torch's `DataLoader` from lazy values, and carries them out of its workers.

torch sends each batch in fresh shared memory, whose page faults cost as much as all our kernels.
"""
