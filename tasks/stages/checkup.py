"""The job behind `opgap doctor`."""

from opgap.artifacts.records import Checkup
from opgap.configs.errors import Unavailable
from opgap.configs.targets import BackendTarget
from opgap.tasks.engine.execute.checkup import try_backend
from opgap.tasks.workers.failures import describe

_CHECK_VERSIONS = " To find a package with the wrong version, run: pip check"


def check_backend(target: BackendTarget) -> Checkup:
    found: dict[str, object] = {"backend": target.backend}
    try:
        try_backend(target, found)
    except Exception as error:
        advice = "" if isinstance(error, Unavailable) else _CHECK_VERSIONS
        found["remedy"] = f"{describe(error)}{advice}"
    return Checkup.model_validate(found)
