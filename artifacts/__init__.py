"""What a run leaves behind: the store, Parquet tables and reports. Nothing here imports torch."""
