"""Users' functions as flat programs that can be compared, rewritten and compiled."""
