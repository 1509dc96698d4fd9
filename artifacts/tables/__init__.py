"""The Parquet tables: their rows, and how they are written and read."""
