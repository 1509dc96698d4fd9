"""Reads YAML into plain values, and remembers the line of each."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from opgap.configs.errors import ConfigError
from opgap.configs.text import read_text

MOST_BYTES = 1_000_000
MOST_DEPTH = 20
MOST_VALUES = 200_000

Location = tuple[str | int, ...]
_TAG = "tag:yaml.org,2002:"
_NULL, _MERGE = f"{_TAG}null", f"{_TAG}merge"
_PLAIN_TAGS = {
    f"{_TAG}{name}"
    for name in ("str", "int", "float", "bool", "null", "timestamp", "value", "merge", "seq", "map")
}
_QUICK_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CHARACTERS_PER_VALUE = 100
_TOO_DEEP = f"nested more than {MOST_DEPTH} deep. Check the brackets and aliases."


@dataclass
class YamlFile:
    """Scalars stay text, for the schema to type. YAML would make `no` false and `1e3` text."""

    path: Path
    content: Any = None
    _lines: dict[Location, int] = field(default_factory=dict)
    _values_read: int = 0

    @classmethod
    def read(cls, path: Path) -> "YamlFile":
        file = cls(path)
        root = file._compose(read_text(path, MOST_BYTES))
        if root is None:
            raise ConfigError(f"{path}: the file is empty. A sweep needs 'models' and 'targets'.")
        file.content = file._convert(root, ())
        return file

    def line_of(self, location: Location) -> int:
        """The line of the value, or of the nearest thing around it that the file has."""
        wanted = _fold_case(location)
        while wanted and wanted not in self._lines:
            wanted = wanted[:-1]
        return self._lines[wanted]

    def _compose(self, text: str) -> yaml.Node | None:
        try:
            documents = [node for node in self._documents(text) if node.tag != _NULL]
        except yaml.MarkedYAMLError as error:
            raise ConfigError(self._describe_syntax_error(error, text)) from None
        except yaml.YAMLError as error:
            reason = str(error).splitlines()[0]
            raise ConfigError(f"{self.path}: not valid YAML: {reason}.") from None
        except RecursionError:
            raise ConfigError(f"{self.path}: {_TOO_DEEP}") from None
        if len(documents) > 1:
            raise self._error(documents[1], "a second document starts here. Keep one per file.")
        return documents[0] if documents else None

    def _documents(self, text: str) -> list[yaml.Node]:
        """libyaml is ten times as quick, and PyYAML's own parser explains errors better."""
        with contextlib.suppress(yaml.YAMLError):
            # First, since libyaml's composer would overflow the stack.
            self._check_extent(yaml.parse(text, _QUICK_LOADER))
            return list(yaml.compose_all(text, _QUICK_LOADER))
        return list(yaml.compose_all(text, yaml.SafeLoader))

    def _check_extent(self, events: Iterable[yaml.Event]) -> None:
        depth = 0
        for count, event in enumerate(events):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MOST_DEPTH:
                raise self._error(event, _TOO_DEEP)
            if count > MOST_VALUES:
                raise self._error(event, f"more than {MOST_VALUES:,} values. Split the file.")

    def _describe_syntax_error(self, error: yaml.MarkedYAMLError, text: str) -> str:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        message = f"{self.path}, line {line}: not valid YAML: {error.problem}"
        if "'\\t'" in str(error.problem):
            return f"{message}. Use spaces, not tabs."
        if (place := text.find("\N{NO-BREAK SPACE}")) >= 0:
            number = text.count("\n", 0, place) + 1
            return f"{message}. Line {number} has a no-break space. Type a plain one in its place."
        if "mapping values" in str(error.problem):
            return f"{message}. Check the indentation, and quote a value that has ': ' in it."
        if error.context and error.context_mark:
            message += f", {error.context} from line {error.context_mark.line + 1}"
        return f"{message}. Check the indentation, brackets and quotes."

    def _convert(self, node: yaml.Node, location: Location, depth: int = 0) -> Any:
        self._admit(node)
        if depth > MOST_DEPTH:
            raise self._error(node, _TOO_DEEP)
        self._lines.setdefault(_fold_case(location), node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            items = enumerate(node.value)
            return [self._convert(item, (*location, i), depth + 1) for i, item in items]
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, location, depth + 1)
        return None if node.tag == _NULL else node.value.strip()

    def _admit(self, node: yaml.Node) -> None:
        # A long text counts as several values, since an alias can repeat that too.
        self._values_read += 1 + len(node.value) // _CHARACTERS_PER_VALUE
        if self._values_read > MOST_VALUES:
            message = f"aliases expand to more than {MOST_VALUES:,} values. Split the file."
            raise self._error(node, message)
        if node.tag not in _PLAIN_TAGS:
            tag = node.tag.replace(_TAG, "!!")
            raise self._error(node, f"opgap reads no tags such as '{tag}'. Write the value itself.")

    def _convert_mapping(
        self, node: yaml.MappingNode, location: Location, depth: int
    ) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        first_lines: dict[str, int] = {}
        for key, value in node.value:
            if key.tag == _MERGE:
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(base, yaml.MappingNode):
                        raise self._error(key, "'<<' needs a mapping, or a list of mappings.")
                    inherited = _overlaid(self._convert(base, location, depth), inherited)
                continue
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be a plain word.")
            self._admit(key)
            name = key.value.strip()
            if name.lower() in first_lines:
                first = first_lines[name.lower()]
                raise self._error(key, f"'{name}' is already set on line {first}. Keep one.")
            line = first_lines[name.lower()] = key.start_mark.line + 1
            self._lines[_fold_case((*location, name))] = line
            own[name] = self._convert(value, (*location, name), depth)
        return _overlaid(inherited, own)

    def _error(self, place: Any, message: str) -> ConfigError:
        return ConfigError(f"{self.path}, line {place.start_mark.line + 1}: {message}")


def _overlaid(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    replaced = {key.lower() for key in over}
    return {key: value for key, value in under.items() if key.lower() not in replaced} | over


def _fold_case(location: Location) -> Location:
    return tuple(part.lower() if isinstance(part, str) else part for part in location)
