"""Export scripts and recipes, as users write them."""
