"""`noxc generate`."""

import nox.generation  # noqa: F401  (first, since it names the extra if transformers is missing)
