"""A partition as rules see it: its operators, its no-ops and its costs."""
