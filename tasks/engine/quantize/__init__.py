"""Brings a program to a target's precision, with its overrides."""
