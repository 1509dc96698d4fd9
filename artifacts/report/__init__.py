"""The report of a run, and how it is put into words."""
