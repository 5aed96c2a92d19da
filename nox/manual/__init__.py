"""The manual memory API. Nothing else in nox imports it."""
