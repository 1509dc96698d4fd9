"""The flow as Prefect deployments: on a schedule, or started by hand."""
