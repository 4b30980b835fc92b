"""The units of work that a plan is made of. Each is a `runtime.batch.Task`."""
