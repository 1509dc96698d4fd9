"""From a module to its culprits, as plain functions. It knows neither Prefect nor the store."""
