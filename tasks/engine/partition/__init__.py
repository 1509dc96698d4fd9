"""Context-aware partitioning, and the plan that records it."""
