"""The `basic` recipe in other projects' loaders. Each is a contender wherever it is installed.

Each module has a class `Loader(path, batch_size, workers)`, whose batches end with the labels.
"""
