"""What hunts have found and tried."""
