"""Prefect flows: what runs, in which order, and where."""

import opgap.tasks  # noqa: F401  Turns Prefect's analytics off before any flow imports it.
