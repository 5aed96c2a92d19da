"""Imports TensorFlow's SavedModels and frozen GraphDefs. TensorFlow itself is imported only once a file is read."""

from nox.frontends.tensorflow.loader import TensorFlowLoader, load_tensorflow
from nox.frontends.tensorflow.structure import TFNode

__all__ = ["TFNode", "TensorFlowLoader", "load_tensorflow"]
