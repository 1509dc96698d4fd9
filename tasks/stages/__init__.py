"""The six stages. Each reads the store, calls the engine in a worker, and stores."""
