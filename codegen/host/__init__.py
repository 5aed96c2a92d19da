"""The printers of a program: host Python, and the C entry points."""
