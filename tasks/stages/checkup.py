"""The job behind `opgap doctor`."""

from opgap.artifacts.records import Checkup
from opgap.configs.backend_target import BackendTarget
from opgap.tasks.engine.execute.checkup import try_backend
from opgap.tasks.workers.failures import blame_for, describe
from opgap.tasks.workers.messages import Blame

_CHECK_VERSIONS = " To find a package with the wrong version, run: pip check"


def check_backend(target: BackendTarget) -> Checkup:
    found: dict[str, object] = {"backend": target.backend}
    try:
        try_backend(target, found)
    except Exception as error:
        advice = "" if blame_for(error) is Blame.SET_UP else _CHECK_VERSIONS
        found["remedy"] = f"{describe(error)}{advice}"
    return Checkup.model_validate(found)
