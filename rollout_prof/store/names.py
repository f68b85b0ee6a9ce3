"""How recorded nodes become the phases that users see, in reports and in `metrics()`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

# A phase's full identity: the name and own label of each phase on the way down to it.
Key = tuple[tuple[str, str | None], ...]


class NodeInfo(NamedTuple):
    """A place in the tree of phases. Its id is its position; node 0 is the root."""

    parent: int
    name: str
    label: str | None
    default_label: bool  # made up by us, to tell engines apart
    echo: bool  # timed by us directly inside the user's phase of the same name
    place: str
    module: str | None  # whose weights it gathers or releases


def keys_of(nodes: Sequence[NodeInfo]) -> list[Key]:
    """The phase of each node. An echo shares its parent's; a lone engine needs no label."""
    several_engines = len({node.label for node in nodes if node.default_label}) > 1
    keys: list[Key] = [()]
    for node in nodes[1:]:
        label = None if node.default_label and not several_engines else node.label
        keys.append(keys[node.parent] if node.echo else (*keys[node.parent], (node.name, label)))
    return keys


def path_of(key: Key) -> tuple[str, ...]:
    return tuple(name for name, _ in key)


def label_of(key: Key) -> str | None:
    """A phase without a label takes that of the nearest phase round it."""
    return next((label for _, label in reversed(key) if label is not None), None)


def display_name(name: str, label: str | None) -> str:
    return name if label is None else f"{name}[{label}]"


def display_path(key: Key) -> str:
    return "/".join(display_name(*part) for part in key)
