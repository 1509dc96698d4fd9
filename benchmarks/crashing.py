"""How long it takes to locate a crash, beside the first release."""

import json
from pathlib import Path

import yaml

from benchmarks.measuring import (
    HERE,
    OPGAP,
    ROUNDS,
    Cost,
    judged,
    measure,
    median_of,
    opgap_at,
    print_table,
)

_FIRST_RELEASE = "596c379"


def locate_crash(folder: Path) -> None:
    sweep = {"models": [f"{HERE / 'models.py'}:crash_among_200"], "targets": ["xnnpack-fp32"]}
    (folder / "sweep.yaml").write_text(yaml.safe_dump(sweep | {"search_s": 900}))
    releases = {_FIRST_RELEASE: opgap_at(_FIRST_RELEASE, folder / "first"), "today": [OPGAP]}

    def run(name: str, number: int) -> Cost:
        options = "--json", "--store", folder / f"{name} {number}"
        return measure([[*releases[name], "run", folder / "sweep.yaml", *options]], statuses=(1,))

    rounds = [{name: run(name, number) for name in releases} for number in range(ROUNDS)]
    costs = {name: median_of([it[name] for it in rounds]) for name in releases}
    rows = []
    for name, cost in costs.items():
        (cell,) = json.loads(cost.outputs[0])["cells"]
        culprits = [(it["ops"], it["handles"]) for it in cell["culprits"]]
        searching = f"{cell['seconds'][cell['error']['stage']]:.1f} s"
        rows.append([name, cost.wall_text, searching, len(cell["trials"]), culprits])
    print_table(["release", "wall", "the failing stage and its search", "trials", "culprits"], rows)
    print("Wall against it:", judged(costs["today"].wall_s / costs[_FIRST_RELEASE].wall_s, 0.5))
