"""A lease is a file whose holder keeps writing the time into it. It outlives no dead process."""

import contextlib
import random
import threading
import time
import uuid
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone

from opgap.artifacts.store.local import Store

_RENEW_SECONDS = 10.0
# Long enough for a busy machine, and for clocks that differ a little.
_TERM = timedelta(minutes=2)
_LOCKS = "locks"


def renew(store: Store, lease: str) -> None:
    store.write(lease, datetime.now(timezone.utc).isoformat().encode())


def is_held(store: Store, lease: str) -> bool | None:
    """None if there is no lease to go by."""
    try:
        renewed = datetime.fromisoformat((store.read(lease) or b"").decode())
    except ValueError:
        return None
    return datetime.now(timezone.utc) - renewed < _TERM


@contextlib.contextmanager
def holding(store: Store, lease: str) -> Iterator[None]:
    released = threading.Event()

    def keep() -> None:
        while not released.wait(_RENEW_SECONDS):
            with contextlib.suppress(OSError):
                renew(store, lease)

    threading.Thread(target=keep, daemon=True).start()
    try:
        yield
    finally:
        released.set()


@contextlib.contextmanager
def locked_by_lease(store: Store) -> Iterator[None]:
    """For a store without file locks. Each writes its claim before it looks for another's."""
    own = f"{_LOCKS}/{uuid.uuid4().hex}"

    def has_rivals() -> bool:
        claims = {f"{_LOCKS}/{name}" for name in store.names(_LOCKS)} - {own}
        return any(is_held(store, f"{claim}/lease") for claim in claims)

    try:
        renew(store, f"{own}/lease")
        while has_rivals():
            # Two that see each other both step back, for different times.
            store.remove(own)
            time.sleep(random.SystemRandom().uniform(0.1, 1.0))
            renew(store, f"{own}/lease")
        with holding(store, f"{own}/lease"):
            yield
    finally:
        store.remove(own)
