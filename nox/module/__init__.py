"""`Module`, as its user sees it. Loading one imports none of the compiler."""
