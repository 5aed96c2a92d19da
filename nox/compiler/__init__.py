"""`compile` and `plan`, the list of passes, and the table of targets."""
