"""What the flow needs of Prefect: its tasks, a server, and what a run shows there."""
