from importlib.util import find_spec

# `make gpu-check` collects this folder on machines that lack it.
collect_ignore_glob = [] if find_spec("transformers") else ["*.py"]
