"""Changes to a lowering that fix a cell, and the search for the cheapest."""
