"""The primitives, a file per family, and the builder that emits them."""
