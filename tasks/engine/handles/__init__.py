"""Numbers the operators, and finds those numbers again in other programs."""
