"""The lower stage: builds the shipped program, and the tapped one."""
