"""YAML and JSON loading. Invalid or oversized input raises ValueError, to which the caller adds the path."""

import json
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import yaml

MAX_DEPTH = 64  # of nested lists and mappings
MAX_YAML_BYTES = 4 << 20
MAX_ALIAS_EXPANSION = 100_000  # characters that all aliases of a file add together; each node counts one more

_DEPTH_CHANGES = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{}'))


@dataclass
class _Extent:
    """The size and nesting depth of a YAML node with its aliases expanded."""

    anchor: str | None = None
    size: int = 1
    depth: int = 0


def load_yaml(path: Path, typed: bool = True) -> Any:
    """Return the content of a YAML file. Unless `typed`, every scalar is a string."""
    with path.open("rb") as file:
        content = file.read(MAX_YAML_BYTES + 1)
    if len(content) > MAX_YAML_BYTES:
        raise ValueError(f"the file exceeds the limit of {MAX_YAML_BYTES >> 20} MiB for YAML")
    try:
        _check_yaml_limits(content)
        return yaml.load(content, yaml.SafeLoader if typed else yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"not valid YAML ({' '.join(str(error).split())})") from error


def load_json(path: Path) -> Any:
    """Return the content of a JSON file."""
    return parse_json(path.read_bytes())


def parse_json(content: bytes) -> Any:
    text = content.decode(json.detect_encoding(content), "surrogatepass")
    _check_depth(_measure_json_depth(text))
    return json.loads(text)


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"lists and mappings are nested past the limit of {MAX_DEPTH} levels")


def _measure_json_depth(text: str) -> int:
    """Return the nesting depth of `text` by counting brackets, which is faster than traversing the parsed value."""
    unescaped = text.encode("ascii", "ignore").replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = unescaped.translate(None, _NON_STRUCTURAL_BYTES).replace(b'""', b"")
    brackets = b"".join(structure.split(b'"')[::2])
    return max(accumulate(map(_DEPTH_CHANGES.__getitem__, brackets)), default=0)


def _check_yaml_limits(content: bytes) -> None:
    """Check depth and alias expansion on the parser's event stream, without recursion or expanding any alias."""
    stack, expansion = [_Extent()], 0
    anchors: dict[str | None, _Extent] = {}
    for event in yaml.parse(content, yaml.BaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            _check_depth(len(stack))
            stack.append(_Extent(event.anchor, depth=1))
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            node = stack.pop()
        elif isinstance(event, yaml.ScalarEvent):
            node = _Extent(event.anchor, 1 + len(event.value))
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise ValueError(f"not valid YAML (the alias *{event.anchor} is undefined or recursive)")
            node = anchors[event.anchor]
            _check_depth(len(stack) - 1 + node.depth)
            if (expansion := expansion + node.size) > MAX_ALIAS_EXPANSION:
                raise ValueError(f"YAML aliases expand past the limit of {MAX_ALIAS_EXPANSION:,} characters")
        else:
            continue
        anchors[node.anchor] = node
        stack[-1].size += node.size
        stack[-1].depth = max(stack[-1].depth, node.depth + 1)
