"""The primitives, a file per family, and the builder that emits them. Custom ops subclass `nox.ops.base.Op`."""

from nox.ops import base as base
