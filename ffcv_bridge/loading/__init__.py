"""What is behind `Loader`: sampling, the passes, the runtime and the workers."""
