"""Export to C: a compiled module as a library that needs no Python, no torch and no heap."""
