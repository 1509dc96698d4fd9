"""What a run starts from, and where and when its tasks run."""
