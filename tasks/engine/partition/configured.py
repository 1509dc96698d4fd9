"""Turns a target's rules from the sweep file into objects."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch.fx import Node

from opgap.artifacts.keys import digest
from opgap.configs.errors import SettingError, suggest
from opgap.configs.rules import Rules
from opgap.configs.sources import Source
from opgap.tasks.engine.model.user_code import LIBRARY_FOLDERS, import_source
from opgap.tasks.graphs.delegation.partition import Partition, Rule, rule_name
from opgap.tasks.graphs.delegation.rules import (
    KeepOnCpu,
    MinOperations,
    MinOperationsPerByte,
    MinOperators,
    NeedsCompute,
)


class RuleError(SettingError):
    """A user's own rule is missing, or raised."""


def built_in_rules(rules: Rules) -> Iterator[Rule]:
    for chosen in rules.keep_on_cpu:
        yield KeepOnCpu(ops=chosen.ops, modules=chosen.modules, handles=chosen.handles)
    if rules.needs_compute:
        yield NeedsCompute()
    if rules.min_operators:
        yield MinOperators(rules.min_operators)
    if rules.min_operations:
        yield MinOperations(rules.min_operations)
    if rules.min_operations_per_byte:
        yield MinOperationsPerByte(rules.min_operations_per_byte)


def load_rules(rules: Rules) -> list[Rule]:
    return [*built_in_rules(rules), *(_OwnRule(text, rules) for text in rules.custom)]


def digest_own_rules(rules: Rules) -> str:
    """Of the files that the user's rules import, so that an edit makes a new plan."""
    load_rules(rules)
    own = {Source.parse(text).location for text in rules.custom}
    files = {
        file
        for name, module in list(sys.modules.items())
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and (name in own or file in own or not file.startswith(LIBRARY_FOLDERS))
        and Path(file).is_file()
    }
    return digest(Path(file).read_bytes() for file in sorted(files))


def unmatched_selectors(rules: Sequence[Rule], nodes: Sequence[Node]) -> list[str]:
    keeping = [rule for rule in rules if isinstance(rule, KeepOnCpu)]
    matched = {text for rule in keeping for node in nodes for text in rule.selectors_matching(node)}
    return [text for rule in keeping for text in rule.selectors() if text not in matched]


class _OwnRule:
    def __init__(self, text: str, rules: Rules) -> None:
        module, self._text = import_source(text, str(rules.import_path)), text
        function = Source.parse(text).function
        if not callable(found := getattr(module, function, None)):
            public = (name for name, value in vars(module).items() if callable(value))
            raise RuleError(f"There is no rule {text}. {suggest(function, public)}")
        self._rule: Rule = found() if isinstance(found, type) else found
        self.name = rule_name(self._rule)

    def __call__(self, node: Node, partition: Partition) -> str | None:
        try:
            return self._rule(node, partition)
        except Exception as error:
            raise RuleError(
                f"The rule {self._text} raised {type(error).__name__} on {node.name}: {error}."
                " A rule takes (node, partition), and returns None or a reason."
            ) from error
