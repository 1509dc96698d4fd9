"""One module per way of running a program."""
