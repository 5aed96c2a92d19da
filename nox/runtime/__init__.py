"""All that a generated module needs to run. Nothing here imports the compiler, sympy, onnx or jinja2."""
