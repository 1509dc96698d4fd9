"""`opgap doctor`."""

from opgap.artifacts.report.blocks import Listing, Text
from opgap.cli.options import JsonOption
from opgap.cli.terminal import ERRORS, RESULTS, print_blocks, print_json


def doctor(as_json: JsonOption = False) -> None:
    """Try each backend on a tiny model, and say how to get what is missing."""
    from opgap.flows.commands.checkups import check_backends
    from opgap.tasks.compat.shortcuts.switch import why_no_shortcuts

    with ERRORS.status("Lowering and running a convolution on each backend"):
        checkups = check_backends()
    if as_json:
        print_json({"backends": checkups, "shortcuts": not why_no_shortcuts()})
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
    if reason := why_no_shortcuts():
        notes.append(Text(f"The shortcuts are off, so lowering is slower: {reason}."))
    headings = "backend", "precisions", "lowers", "executes", "on"
    print_blocks(RESULTS, [Listing("", headings, rows), *notes])
