"""The first pass: the user's `pipelines` become a forest of nodes, one for each single step."""
