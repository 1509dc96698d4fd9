"""The middle three stages, for a program that was lowered and run elsewhere."""
