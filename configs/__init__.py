"""The sweep schema, and the sweeps that ship. Nothing here imports torch or Prefect."""
