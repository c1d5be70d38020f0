"""Nested containers of arrays, such as the pytrees in which JAX and flax keep parameters."""

import dataclasses
import numbers
import sys
from collections.abc import Iterable, Iterator, Mapping, MappingView, Sequence, Set
from typing import Any

import numpy as np

from tallyboard._errors import refused

_TEXT = (str, bytes)


def children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys and the members of a container, or None for anything else."""
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, (list, tuple)):
        return zip(node._fields, node, strict=True) if hasattr(node, "_fields") else enumerate(node)
    if (
        node is None
        or hasattr(node, "shape")
        or isinstance(node, (Iterator, Sequence, Set, MappingView))
    ):
        return None
    # Before dataclasses: JAX knows which of their fields are settings and not arrays.
    if jax_trees := sys.modules.get("jax.tree_util"):
        members, _ = jax_trees.tree_flatten_with_path(node, lambda member: member is not node)
        if not members or members[0][0]:
            return [(_jax_key(path[0]), member) for path, member in members]
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [(field.name, getattr(node, field.name)) for field in dataclasses.fields(node)]
    return None


def tagged(tree: Any, prefix: str | None) -> dict[Any, Any]:
    """The arrays of a tree, or of pairs of a name and an array, by their paths joined with `/`."""
    if not (prefix is None or isinstance(prefix, str)):
        raise refused(TypeError(f"prefix must be a str, not {type(prefix).__name__}"))
    if not isinstance(tree, Mapping) and (children(tree) is None or _is_pairs(tree)):
        tree = _top_level(tree)
    if prefix is None and isinstance(tree, Mapping) and _is_flat(tree):
        return dict(tree)
    found: dict[str, Any] = {}
    for tag, leaf in _leaves(tree, (prefix or "").removesuffix("/")):
        if tag in found:
            raise refused(ValueError(f"two entries have the tag {tag!r}"))
        found[tag] = leaf
    return found


def _top_level(values: Any) -> Any:
    if hasattr(values, "keys"):
        return dict(values)
    if hasattr(values, "shape") or not isinstance(values, Iterable) or isinstance(values, _TEXT):
        raise refused(TypeError(f"a mapping or a pytree is expected, not {type(values).__name__}"))
    return dict(items) if _is_pairs(items := list(values)) else items


def _is_pairs(items: Any) -> bool:
    return isinstance(items, Sequence) and all(
        isinstance(item, (list, tuple)) and len(item) == 2 and isinstance(item[0], _TEXT)
        for item in items
    )


def _is_flat(mapping: Mapping[Any, Any]) -> bool:
    """Whether these are tags and what `add_histogram` takes, which includes a list of arrays."""
    for tag, values in mapping.items():
        if not (tag is None or isinstance(tag, _TEXT)):
            return False
        if not (hasattr(values, "shape") or _is_plain(values)):
            return False
    return True


def _is_plain(values: Any) -> bool:
    if _is_numbers(values):
        return True
    return all(map(_is_plain, values)) if isinstance(values, list) else children(values) is None


def _is_numbers(values: Any) -> bool:
    """Whether this is a plain list or tuple of numbers, at any depth."""
    if type(values) not in (list, tuple) or not values:
        return False
    if all(issubclass(kind, (numbers.Number, np.generic)) for kind in set(map(type, values))):
        return True
    return all(map(_is_numbers, values))


def _leaves(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    members = None if _is_numbers(node) else children(node)
    if members is None:
        yield path, node
        return
    for key, member in members:
        # flax's `flatten_dict` has tuples for keys.
        name = "/".join(map(str, key)) if isinstance(key, tuple) else str(key)
        yield from _leaves(member, f"{path}/{name}" if path else name)


def _jax_key(key: Any) -> Any:
    return next((getattr(key, name) for name in ("key", "name", "idx") if hasattr(key, name)), key)
