"""The execute stage: runs the shipped and the tapped program on the target's device."""
