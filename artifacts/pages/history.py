"""The page with every sweep's last nights."""

from opgap.artifacts.formats import FORMAT
from opgap.artifacts.history import wording
from opgap.artifacts.history.nights import read_history
from opgap.artifacts.pages.assets import assets, template
from opgap.artifacts.store.local import Store

HISTORY_PAGE = "history.html"


def render_history(store: Store, query: str = "") -> bytes:
    """`query` ends the link to each report."""
    page = template("history.html").render(
        history=read_history(store),
        wording=wording,
        location=store.location,
        format=FORMAT,
        query=query,
        style=assets("page.css", "history.css"),
    )
    return page.lstrip().encode(errors="replace")


def write_history(store: Store) -> None:
    """For a store that is opened as files, or published."""
    store.write(HISTORY_PAGE, render_history(store))
