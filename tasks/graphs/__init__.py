"""Reading, tagging and running exported programs. Only workers import this."""
