"""What opgap needs of Prefect that has no public name."""

from operator import attrgetter

# A runner can take a deployment only by applying it, which would start its schedule again.
served_deployments = attrgetter("_deployment_registry._deployment_ids")
