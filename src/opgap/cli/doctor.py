"""`opgap doctor`."""

from opgap.cli.options import JsonOption
from opgap.cli.tables import Listing
from opgap.cli.terminal import ERRORS, RESULTS, plain, print_json


def doctor(as_json: JsonOption = False) -> None:
    """Try each backend on a tiny model, and say how to mend what is missing."""
    from opgap.flows.checkups import check_backends

    with ERRORS.status("Lowering and running a convolution on each backend"):
        checkups = check_backends()
    if as_json:
        print_json({"backends": checkups})
        return
    rows = Listing("backend", "lowers", "executes", "on")
    for checkup in checkups:
        answers = (
            plain("yes", "green") if can else plain("no", "red")
            for can in (checkup.can_lower, checkup.can_execute)
        )
        place = f"{checkup.ran_on}: {checkup.device}" if checkup.ran_on else ""
        rows.add_row(plain(checkup.backend), *answers, plain(place))
    RESULTS.print(rows)
    RESULTS.print()
    for checkup in checkups:
        if checkup.mend:
            RESULTS.print(
                plain(f"{checkup.backend}: ", "bold") + plain(checkup.mend), soft_wrap=True
            )
