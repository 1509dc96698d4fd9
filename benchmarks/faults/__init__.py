"""Random graphs with one planted fault or none, and how often opgap is right about them."""
