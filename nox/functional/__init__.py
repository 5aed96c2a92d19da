"""The functions that build graphs, under torch's names: a file per family. All are exported from `nox`."""

from nox.functional.activations import *  # noqa: F403
from nox.functional.arithmetic import *  # noqa: F403
from nox.functional.attention import *  # noqa: F403
from nox.functional.contraction import *  # noqa: F403
from nox.functional.creation import *  # noqa: F403
from nox.functional.distinct import *  # noqa: F403
from nox.functional.error_function import *  # noqa: F403
from nox.functional.interpolation import *  # noqa: F403
from nox.functional.joining import *  # noqa: F403
from nox.functional.logarithms import *  # noqa: F403
from nox.functional.losses import *  # noqa: F403
from nox.functional.matmuls import *  # noqa: F403
from nox.functional.normalisation import *  # noqa: F403
from nox.functional.padding import *  # noqa: F403
from nox.functional.quantisation import *  # noqa: F403
from nox.functional.ragged import *  # noqa: F403
from nox.functional.randomness import *  # noqa: F403
from nox.functional.reductions import *  # noqa: F403
from nox.functional.sampling import *  # noqa: F403
from nox.functional.searching import *  # noqa: F403
from nox.functional.selection import *  # noqa: F403
from nox.functional.shaping import *  # noqa: F403
from nox.functional.spatial import *  # noqa: F403
from nox.functional.subscripts import *  # noqa: F403
