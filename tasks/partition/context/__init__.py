"""Context-aware partitioning: a layer around any partitioner that judges nodes by their company."""
