"""`Problem`, its pure evaluation and the executors that run it."""
