"""What takes many lowerings. A flow starts a search after the stages."""
