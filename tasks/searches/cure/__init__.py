"""Changes to a lowering that mend a cell, and the search for the cheapest."""
