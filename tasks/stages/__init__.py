"""The six Prefect tasks. Each reads the store, calls the engine in a worker, and stores."""
