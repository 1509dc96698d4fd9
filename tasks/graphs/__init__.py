"""Reading, tagging and running exported programs, whatever the backend."""
