"""Reads YAML into plain values, and remembers the line of each."""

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
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


@dataclass
class YamlFile:
    """Scalars stay text, for the schema to type. YAML would make `no` false and `1e3` text."""

    path: Path
    content: Any = None
    _lines: dict[Location, int] = field(default_factory=dict)
    _values_read: int = 0

    @classmethod
    def read(cls, path: Path) -> "YamlFile":
        if path.stat().st_size > MOST_BYTES:
            raise ConfigError(f"{path}: a sweep file may have {MOST_BYTES:,} bytes. Split it.")
        file = cls(path)
        root = file._compose(read_text(path))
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
            documents = [
                node for node in yaml.compose_all(text, yaml.SafeLoader) if node.tag != _NULL
            ]
        except yaml.MarkedYAMLError as error:
            raise ConfigError(self._describe_syntax_error(error)) from None
        except yaml.YAMLError as error:
            reason = str(error).splitlines()[0]
            raise ConfigError(f"{self.path}: not valid YAML: {reason}.") from None
        except RecursionError:
            raise ConfigError(f"{self.path}: nested more than {MOST_DEPTH} deep.") from None
        if len(documents) > 1:
            raise self._error(documents[1], "a second document starts here. Keep one per file.")
        return documents[0] if documents else None

    def _describe_syntax_error(self, error: yaml.MarkedYAMLError) -> str:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        message = f"{self.path}, line {line}: not valid YAML: {error.problem}"
        if "'\\t'" in str(error.problem):
            return f"{message}. Use spaces, not tabs."
        if error.context and error.context_mark:
            message += f", {error.context} from line {error.context_mark.line + 1}"
        return f"{message}. Check the indentation, brackets and quotes."

    def _convert(self, node: yaml.Node, location: Location, depth: int = 0) -> Any:
        self._values_read += 1
        if self._values_read > MOST_VALUES:
            raise self._error(node, f"aliases expand to more than {MOST_VALUES:,} values.")
        if depth > MOST_DEPTH:
            raise self._error(node, f"nested more than {MOST_DEPTH} deep.")
        self._lines.setdefault(_fold_case(location), node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            items = enumerate(node.value)
            return [self._convert(item, (*location, i), depth + 1) for i, item in items]
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, location, depth + 1)
        return None if node.tag == _NULL else node.value.strip()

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
                    inherited = self._convert(base, location, depth) | inherited
                continue
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be a plain word.")
            name = key.value.strip()
            if name.lower() in first_lines:
                first = first_lines[name.lower()]
                raise self._error(key, f"'{name}' is already set on line {first}. Keep one.")
            line = first_lines[name.lower()] = key.start_mark.line + 1
            self._lines[_fold_case((*location, name))] = line
            own[name] = self._convert(value, (*location, name), depth)
        return inherited | own

    def _error(self, node: yaml.Node, message: str) -> ConfigError:
        return ConfigError(f"{self.path}, line {node.start_mark.line + 1}: {message}")


def _fold_case(location: Location) -> Location:
    return tuple(part.lower() if isinstance(part, str) else part for part in location)
