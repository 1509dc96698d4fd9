"""Changes to the weights themselves, which cost nothing at run time."""
