"""`opgap doctor`."""

from opgap.artifacts.report.blocks import Listing, Text
from opgap.cli.options import JsonOption, PythonOption
from opgap.cli.terminal import ERRORS, RESULTS, plain, print_blocks, print_json


def doctor(as_json: JsonOption = False, python: PythonOption = None) -> None:
    """Try each backend on a tiny model, and say how to get what is missing."""
    from opgap.configs.environments import Environment
    from opgap.configs.loading import Request
    from opgap.flows.commands.checkups import check_backends
    from opgap.tasks.compat.shortcuts.switch import why_no_shortcuts
    from opgap.tasks.workers.environments import toolchain_of

    chosen = Request(python=python).environment() or Environment()
    toolchain = toolchain_of(chosen, "doctor", lambda news: ERRORS.print(plain(news)))
    found = toolchain.report(chosen.name)
    with ERRORS.status("Lowering and running a convolution on each backend"):
        checkups = check_backends(toolchain)
    no_shortcuts = why_no_shortcuts(toolchain.versions)
    if as_json:
        print_json({"environment": found, "backends": checkups, "shortcuts": not no_shortcuts})
        return
    rows = [
        [
            Text(it.backend),
            Text(" ".join(name.removeprefix(f"{it.backend}-") for name in it.targets)),
            *(
                Text("yes", "good") if can else Text("no", "bad")
                for can in (it.can_lower, it.can_execute)
            ),
            Text(f"{it.ran_on}: {it.device}" if it.ran_on else ""),
        ]
        for it in checkups
    ]
    notes = [Text(it.remedy, "verbatim", it.backend) for it in checkups if it.remedy]
    if no_shortcuts:
        notes.append(Text(f"The shortcuts are off, so lowering is slower: {no_shortcuts}."))
    if found.problem and all(it.remedy != found.problem for it in checkups):
        notes.append(Text(found.problem, "warning", "Warning"))
    headings = "backend", "precisions", "lowers", "executes", "on"
    print_blocks(RESULTS, [Text(str(found), "strong"), Listing("", headings, rows), *notes])
