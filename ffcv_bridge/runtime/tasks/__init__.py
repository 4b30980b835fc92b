"""Tasks: the units of work on a batch that a plan is made of."""
