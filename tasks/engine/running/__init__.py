"""Replays samples on a device."""
