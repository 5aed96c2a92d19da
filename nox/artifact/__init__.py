"""The artifact: a compiled module as a folder. Only `rebuild` imports the compiler.

Format 1 must load in every later release. So each key and file name is spelt out here, never taken from the name of a
Python field, and a change that old artifacts cannot follow needs a new format number and a reader for each.
"""
