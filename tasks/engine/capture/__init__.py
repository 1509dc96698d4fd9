"""Watches a user's own lowering as it runs, and repeats it for other programs."""
