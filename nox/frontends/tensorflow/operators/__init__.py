"""TensorFlow's ops, a file per family. Importing this package registers them all."""

from nox.frontends.tensorflow.operators import arithmetic, indexing, layers, lists, shaping
from nox.frontends.tensorflow.operators.common import OPERATORS

__all__ = ["OPERATORS", "arithmetic", "indexing", "layers", "lists", "shaping"]
