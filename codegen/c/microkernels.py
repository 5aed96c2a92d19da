"""Chooses the hand-written C that a module's kernels call."""

from __future__ import annotations

import re
from collections.abc import Iterable

from nox.codegen.render import read

# Each file of microkernels, and the headers that come before it. A file comes before those that it calls.
_HEADERS = {
    "attention_gradient_body.h": ("vectors.h",),
    "staged_body.h": ("vectors.h",),
    "inner_products_body.h": ("vectors.h",),
    "quantised_body.h": ("vectors.h", "panels.h"),
    "blockwise_body.h": ("vectors.h", "panels.h", "dot_products.h"),
    "integer_body.h": ("vectors.h", "tiling.h", "dot_products.h"),
    "bfloat16_body.h": ("vectors.h", "tiling.h", "dot_products.h"),
    "float_body.h": ("vectors.h", "tiling.h"),
    "transpose_body.h": ("vectors.h",),
    "depthwise_body.h": ("vectors.h",),
    "outer_body.h": ("vectors.h",),
    "winograd_body.h": ("vectors.h", "winograd_points.h"),
    "winograd_filters_body.h": ("vectors.h", "winograd_points.h"),
    "attention_body.h": ("vectors.h",),
}
_DEFINITION = re.compile(r"^(?:void|bool|float) (nox_\w+)\(", re.MULTILINE)
_NAME = re.compile(r"\bnox_\w+")


def source(kernels: Iterable[str]) -> str:
    """All that these kernels call, as one file."""
    return _joined(_called(kernels))


def units(kernels: Iterable[str]) -> list[str]:
    """The same in parts that are compiled apart, so that modules which call different ones still share each object."""
    return [_joined([body]) for body in _called(kernels)]


def _called(kernels: Iterable[str]) -> list[str]:
    names, bodies = {name for kernel in kernels for name in _NAME.findall(kernel)}, []
    for body in _HEADERS:
        text = read(f"kernels/c/{body}")
        if not names.isdisjoint(_DEFINITION.findall(text)):
            bodies.append(body)
            names.update(_NAME.findall(text))
    return bodies


def _joined(bodies: list[str]) -> str:
    headers = dict.fromkeys(header for body in bodies for header in _HEADERS[body])
    return "\n".join(read(f"kernels/c/{name}") for name in (*headers, *bodies))
