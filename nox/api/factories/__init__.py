"""The functions that build graphs, under torch's names: a file per family. All are exported from `nox`."""

from nox.api.factories.activations import *  # noqa: F403
from nox.api.factories.arithmetic import *  # noqa: F403
from nox.api.factories.contraction import *  # noqa: F403
from nox.api.factories.creation import *  # noqa: F403
from nox.api.factories.distinct import *  # noqa: F403
from nox.api.factories.error_function import *  # noqa: F403
from nox.api.factories.interpolation import *  # noqa: F403
from nox.api.factories.joining import *  # noqa: F403
from nox.api.factories.losses import *  # noqa: F403
from nox.api.factories.normalisation import *  # noqa: F403
from nox.api.factories.padding import *  # noqa: F403
from nox.api.factories.products import *  # noqa: F403
from nox.api.factories.quantisation import *  # noqa: F403
from nox.api.factories.ragged import *  # noqa: F403
from nox.api.factories.randomness import *  # noqa: F403
from nox.api.factories.reductions import *  # noqa: F403
from nox.api.factories.sampling import *  # noqa: F403
from nox.api.factories.searching import *  # noqa: F403
from nox.api.factories.selection import *  # noqa: F403
from nox.api.factories.shaping import *  # noqa: F403
from nox.api.factories.spatial import *  # noqa: F403
from nox.api.factories.subscripts import *  # noqa: F403
