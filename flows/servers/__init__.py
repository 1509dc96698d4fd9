"""The Prefect server that a run reports to, and the one that serves its pages."""
