"""Many nights from a few real runs, copied to other dates."""

import json
import shutil
from datetime import datetime, timedelta, timezone

from opgap.artifacts.runs.folder import new_run_id

FIRST = datetime(2025, 3, 1, 2, tzinfo=timezone.utc)


def copy_run(source, store, day, retry_of=None, edit=lambda report: None):
    """`source` is a run's folder. Returns the copy's id."""
    started = FIRST + timedelta(days=day)
    run = new_run_id(started)
    folder = shutil.copytree(source, store / "runs" / run, ignore=lambda *_: ["summary.json"])
    own = {"started": started.isoformat(), "parent": retry_of, "first_run": retry_of}
    header, report = (json.loads((folder / it).read_text()) for it in ("run.json", "report.json"))
    edit(report)
    (folder / "run.json").write_text(json.dumps(header | own))
    (folder / "report.json").write_text(json.dumps(report | own | {"run": run}))
    return run


def a_month(nights, store):
    """It breaks on the 11th and is mended, and again on the 26th, with an upgrade.

    The 11th has a retry that same day, and the 27th one after the last night.
    """

    def before_the_upgrade(report):
        report["cells"][0]["environment"]["executorch"] = "1.4.1"

    shutil.copytree(nights.store, store, ignore=lambda *_: ["runs"])
    healthy, broken, fixed = (nights.store / "runs" / it.id for it in nights.runs)
    runs = [
        copy_run(broken if day == 10 else healthy, store, day, edit=before_the_upgrade)
        for day in range(25)
    ]
    runs += (copy_run(broken, store, day) for day in range(25, 30))
    retries = copy_run(fixed, store, 10.3, runs[10]), copy_run(fixed, store, 31, runs[26])
    return runs, retries
