"""The artifact: a compiled module as a folder.

Every format must load in every later release. So the fields of its records, and of the program's steps, keep their
stored names, and a change that old artifacts cannot follow needs a new format number and a step in `formats.upgraded`.
"""
