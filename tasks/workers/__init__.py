"""Processes that run backend code, so that its crashes and hangs end one job and nothing else."""
