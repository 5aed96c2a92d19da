"""The users of each value of a function."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from nox.ir.graph import Function, Node, Region, Value


class Users:
    """A region that returns a value uses it, and so does an If or a Loop that captures it."""

    def __init__(self, function: Function | Region) -> None:
        body = function if isinstance(function, Region) else function.body
        self.regions = [body, *(region for node in body.walk() for region in node.op.regions)]
        self._users: dict[Value, list[Node | None]] = defaultdict(list)
        for region in self.regions:
            for node in region.nodes:
                for value in node.inputs:
                    self._users[value].append(node)
            for value in region.results:
                self._users[value].append(None)

    def of(self, value: Value) -> Sequence[Node | None]:
        """The nodes that use the value, and None for each region that returns it."""
        return self._users[value]

    def only(self, value: Value) -> Node | None:
        """The node that uses the value, if nothing else does and it uses it once."""
        found = self._users[value]
        return found[0] if len(found) == 1 else None
