"""Asks the rules, withdraws what they reject, and repeats until nothing changes."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from opgap.tasks.engine.partition.clusters import find_clusters
from opgap.tasks.engine.partition.splitting import entangled, split
from opgap.tasks.graphs.delegation.constants import Constants
from opgap.tasks.graphs.delegation.partition import Partition, Rule, rule_name
from opgap.tasks.graphs.operators import is_helper

_ENTANGLED = "it is delegated only together with nodes on both sides of a withdrawn node"
_UNUSED = "the operators that it serves were withdrawn"


@dataclass(frozen=True)
class Withdrawal:
    """Why a node that the backend would take is on the CPU."""

    rule: str
    round: int
    reason: str


@dataclass(frozen=True)
class Negotiation:
    rules: Sequence[Rule]
    constants: Constants
    view: Callable[[Sequence[Node]], Partition]
    backend_clusters: Callable[[], Iterable[Iterable[Node]]]
    decided: Mapping[Node, Withdrawal]
    """Withdrawals from an earlier lowering, each repeated in its round."""
    pairs_quantizers: bool = False

    def settle(self, proposal: Sequence[Node]) -> tuple[list[Partition], dict[Node, Withdrawal]]:
        """What is left of one proposed partition.

        It ends, since a node never comes back, and only finitely many rounds withdraw nothing.
        """
        withdrawn: dict[Node, Withdrawal] = {}
        pieces = [self.view(proposal)]
        accepted: set[tuple[Node, ...]] = set()
        clusters = None
        last_decided = max(
            (self.decided[n].round for n in proposal if n in self.decided), default=0
        )
        for number in itertools.count(1):
            rejected: dict[Node, Withdrawal] = {}
            for piece in pieces:
                found = {} if piece.nodes in accepted else self._ask(piece, number)
                accepted.update([] if found else [piece.nodes])
                rejected.update(found)
                rejected.update(self._due(piece, number))
            if not rejected and number >= last_decided:
                break
            if not rejected:
                continue
            clusters = clusters or find_clusters(
                proposal, self.constants, self.backend_clusters(), self.pairs_quantizers
            )
            withdrawn.update(rejected)
            for node, cause in rejected.items():
                _withdraw(clusters[node], withdrawn, cause, f"it belongs with {node.name}")
            node, cause = next(iter(rejected.items()))
            stuck = entangled(proposal, clusters, withdrawn)
            _withdraw(stuck, withdrawn, cause, _ENTANGLED)
            pieces = []
            for nodes in split(proposal, clusters, withdrawn, self.constants):
                if all(is_helper(part) or part in self.constants for part in nodes):
                    _withdraw(nodes, withdrawn, cause, _UNUSED)
                else:
                    pieces.append(self.view(nodes))
        return pieces, withdrawn

    def _ask(self, piece: Partition, number: int) -> dict[Node, Withdrawal]:
        rejected = {}
        for node in piece.operators or piece.nodes:
            for rule in self.rules:
                reason = rule(node, piece)
                if reason is None:
                    continue
                if not (isinstance(reason, str) and reason):
                    raise TypeError(
                        f"The rule {rule_name(rule)} returned {reason!r}. Return None to accept a"
                        " node, or the reason for rejecting it as text."
                    )
                rejected[node] = Withdrawal(rule_name(rule), number, reason)
                break
        return rejected

    def _due(self, piece: Partition, number: int) -> dict[Node, Withdrawal]:
        known = ((node, self.decided.get(node)) for node in piece.nodes)
        return {node: cause for node, cause in known if cause and cause.round <= number}


def _withdraw(
    nodes: Iterable[Node], withdrawn: dict[Node, Withdrawal], cause: Withdrawal, reason: str
) -> None:
    for node in nodes:
        withdrawn.setdefault(node, replace(cause, reason=reason))
