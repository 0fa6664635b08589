"""Orders and cycles in a graph of rules. Neither function recurses, since a chain may be long."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from jaxkern.grammar._limits import spend

Node = TypeVar("Node", bound=Hashable)


def postorder(
    starts: Iterable[Node],
    successors: Callable[[Node], Iterable[Node]],
    seen: set[Node] | None = None,
) -> list[Node]:
    """The nodes that `starts` reach, each after its successors but for those on a cycle with it.

    Nodes in `seen` are left out, and the others are added to it.
    """
    seen = set() if seen is None else seen
    order: list[Node] = []
    path: list[Node] = []
    unvisited = [iter(starts)]
    while unvisited:
        for node in unvisited[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                unvisited.append(iter(successors(node)))
                break
        else:
            unvisited.pop()
            order += path[-1:]
            del path[-1:]
    spend(2 * len(order))
    return order


def cycles(
    starts: Iterable[Node], successors: Callable[[Node], Iterable[Node]]
) -> list[list[Node]]:
    """The strongly connected components that hold a cycle (Kosaraju)."""
    order = postorder(starts, successors)
    predecessors: dict[Node, list[Node]] = {node: [] for node in order}
    for node in order:
        for successor in successors(node):
            predecessors[successor].append(node)
    seen: set[Node] = set()
    components = [postorder([node], predecessors.__getitem__, seen) for node in reversed(order)]
    return [c for c in components if len(c) > 1 or (c and c[0] in predecessors[c[0]])]
