"""Runs samples on a device, times it, and reads what it has dumped."""
