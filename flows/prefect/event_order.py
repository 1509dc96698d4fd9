"""The order of events in opgap's own server. Prefect's settings name this module."""

from prefect.server.events.ordering import memory
from prefect.server.events.schemas.events import ReceivedEvent


class CausalOrdering(memory.CausalOrdering):
    async def wait_for_leader(self, event: ReceivedEvent) -> None:
        """A flow run's state before may have gone through another server on the same database.

        Prefect would wait 15 minutes for that event, and hold back every notification meanwhile.
        """
        if not event.event.startswith("prefect.flow-run."):
            await super().wait_for_leader(event)
