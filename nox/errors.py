"""The errors that nox raises. Each names what was found, what was expected and the way out."""


class NoxError(Exception):
    """The base of every error that nox raises on purpose."""


class DomainError(NoxError, ValueError):
    """A dim lies outside its bounds, has none, or the domain itself is malformed."""


class ShapeError(NoxError, ValueError):
    """Shapes or types do not fit together."""


class InputError(NoxError, ValueError):
    """An argument is missing, unknown, of the wrong type, or holds an index out of range."""


class UnknownNameError(InputError, KeyError):
    """A mapping has no such key."""

    __str__ = InputError.__str__  # a KeyError would quote its message


class UnknownLengthError(ShapeError, TypeError):
    """Python needs an int where a tensor has a symbolic extent, or none."""


class ModelError(NoxError, ValueError):
    """A graph or a model file is malformed."""


class UnsupportedError(NoxError, NotImplementedError):
    """The model is valid, but nox cannot compile it."""


class DeviceError(NoxError, RuntimeError):
    """A device is absent, too small, or not the one that the code was built for."""


class CompileError(NoxError, RuntimeError):
    """Generated code could not be built, or a stage of the compiler broke an invariant."""
