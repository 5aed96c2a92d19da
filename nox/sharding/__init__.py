"""Splits a function among ranks: `sites` lists the choices, `choice` makes them, and `partition` emits a part."""
