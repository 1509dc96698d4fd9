"""Finds the store that a user names."""

import os
from pathlib import Path

from opgap.artifacts.store.local import Store
from opgap.configs.errors import ConfigError


def open_store(location: str | Path | None = None) -> Store:
    chosen = str(location or os.environ.get("OPGAP_STORE") or ".opgap")
    if chosen.lower().startswith("s3://"):
        # Only now, since Arrow is slow to import.
        from opgap.artifacts.store.s3 import S3Store

        return S3Store.at_uri(chosen)
    if "://" in chosen:
        raise ConfigError(f"A store is a folder or s3://BUCKET/PREFIX, not '{chosen}'.")
    return Store(Path(chosen).expanduser().resolve())
