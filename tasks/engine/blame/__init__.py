"""Finds the culprits among the gaps, and puts them into words."""
