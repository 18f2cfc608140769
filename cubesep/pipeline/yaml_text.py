"""YAML read as text, for pydantic to type. YAML's own typing would make 030 into 24, and `no` into False."""

from __future__ import annotations

from typing import Any

import yaml

from cubesep.errors import InputError

_NULLS = ("", "~", "null", "Null", "NULL")


def load_yaml(text: str, source: str) -> Any:
    """Mappings, lists, strings and None.

    >>> load_yaml("use: [030, 044]\\nmask:", "a recipe")
    {'use': ['030', '044'], 'mask': None}
    """
    try:
        root = yaml.compose(text, yaml.BaseLoader)
        return None if root is None else _value(root, source)
    except RecursionError:
        raise InputError(f"{source}: an alias refers to itself; remove it") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or getattr(error, "reason", "not YAML")
        raise InputError(
            f"{source}{line}: {problem}; indent with spaces, and quote a pattern that starts with {{ or is inside {{ }}"
        ) from None


def _value(node: yaml.Node, source: str) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.style is None and node.value in _NULLS else node.value.strip()
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, source) for item in node.value]
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key_node, value_node in node.value:
        key, value = _value(key_node, source), _value(value_node, source)
        where = f"{source}, line {key_node.start_mark.line + 1}"
        if not isinstance(key, str):
            raise InputError(f"{where}: a key must be a name")
        if key in own:
            raise InputError(f"{where}: the key '{key}' appears twice; keep one")
        if key == "<<" and isinstance(value, dict):
            merged |= value
        else:
            own[key] = value
    return merged | own
