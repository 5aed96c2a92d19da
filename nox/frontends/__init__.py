"""Importers for models that do not come as ONNX files: a package for each framework."""
