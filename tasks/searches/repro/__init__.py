"""Writes a script that reproduces a fault without opgap, and a bug report."""
