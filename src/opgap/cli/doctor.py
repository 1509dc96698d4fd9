"""`opgap doctor`."""

from opgap.cli.options import JsonOption
from opgap.cli.terminal import ERRORS, RESULTS, listing, plain, print_json


def doctor(as_json: JsonOption = False) -> None:
    """Try each backend on a tiny model, and say how to get what is missing."""
    from opgap.flows.commands.checkups import check_backends
    from opgap.tasks.compat.shortcuts.switch import why_no_shortcuts

    with ERRORS.status("Lowering and running a convolution on each backend"):
        checkups = check_backends()
    if as_json:
        print_json({"backends": checkups, "shortcuts": not why_no_shortcuts()})
        return
    rows = listing("backend", "precisions", "lowers", "executes", "on")
    for checkup in checkups:
        answers = (
            plain("yes", "green") if can else plain("no", "red")
            for can in (checkup.can_lower, checkup.can_execute)
        )
        place = f"{checkup.ran_on}: {checkup.device}" if checkup.ran_on else ""
        precisions = " ".join(it.removeprefix(f"{checkup.backend}-") for it in checkup.targets)
        rows.add_row(plain(checkup.backend), plain(precisions), *answers, plain(place))
    RESULTS.print(rows)
    RESULTS.print()
    for checkup in checkups:
        if checkup.remedy:
            RESULTS.print(
                plain(f"{checkup.backend}: ", "bold") + plain(checkup.remedy), soft_wrap=True
            )

    if reason := why_no_shortcuts():
        RESULTS.print(plain(f"The shortcuts are off, so lowering is slower: {reason}."))
