"""The version that every stored file carries."""

from pydantic import BaseModel, ConfigDict

from opgap.configs.errors import OpgapError

FORMAT = 1
MANIFEST_FORMAT = 3
"""Of a manifest that refers to blobs. In format 2, a program holds its tensors itself."""


class StoreError(OpgapError):
    """The store cannot be read or written."""


class Record(BaseModel):
    """A small value that is stored as JSON, or passed between processes."""

    # Deferred, since building every record's validator would be a fifth of `opgap show`.
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants", defer_build=True)


def require_known_format(version: int, what: object, latest: int = FORMAT) -> None:
    if version > latest:
        raise StoreError(
            f"{what} has format {version}, and this opgap reads up to {latest}. Upgrade opgap."
        )
