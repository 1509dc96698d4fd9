"""The gap stage: compares, ranks the culprits, and gives the verdict."""
