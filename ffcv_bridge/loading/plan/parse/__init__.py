"""The first pass: makes a step of each entry in the user's pipelines."""
