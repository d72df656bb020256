"""Which jobs may run, and in what order. Nothing here places a job on nodes."""
