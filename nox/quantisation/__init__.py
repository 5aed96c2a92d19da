"""`nox.quantize`: passes from a float graph to one with integer weights, and perhaps integer activations."""

from nox.quantisation.quantiser import quantize
from nox.quantisation.report import Report
from nox.quantisation.schemes import SCHEMES

__all__ = ["SCHEMES", "Report", "quantize"]
