"""A job's turn on a device, with a folder of its own there.

The task holds the turn and not the worker, so that a killed worker leaves nothing behind.
"""

import contextlib
import functools
import re
import shlex
import threading
import uuid
from collections.abc import Iterator

from opgap.configs.devices import RunnerDevice
from opgap.configs.errors import OpgapError, Unavailable
from opgap.tasks.devices.links import (
    STOP_RUNNER,
    ConnectionLost,
    DeviceError,
    open_link,
    quote_path,
    retrying,
)
from opgap.tasks.stages.context import RunContext
from opgap.tasks.stages.failure import as_stage_failure


def limit_name(device: RunnerDevice) -> str:
    return re.sub(r"[^\w.]+", "-", f"opgap-device {device.address}")


@contextlib.contextmanager
def holding_device(device: RunnerDevice | None, context: RunContext) -> Iterator[str | None]:
    """Yields the job's folder. The host's own runtime needs neither a turn nor a folder."""
    if device is None:
        yield None
        return
    name = limit_name(device)
    # The lock spares this process's own tasks the server's pauses between tries.
    with _lock(name), context.lease(name):
        folder = _make_folder(device)
        try:
            yield folder
        finally:
            _remove_folder(device, folder, context)


@functools.cache
def _lock(name: str) -> threading.Lock:
    return threading.Lock()


def _make_folder(device: RunnerDevice) -> str:
    link, name = open_link(device), f"opgap-{uuid.uuid4().hex}"
    parent = quote_path(device.folder) if device.folder else link.default_folder
    # A second try may find the folder that the first made.
    script = f"cd {parent} && {{ [ -d {name} ] || mkdir -m 700 {name}; }} && cd {name} && pwd"
    try:
        answer = retrying(lambda: link.require(script, "make a folder"))
    except (ConnectionLost, DeviceError) as error:
        advice = "Give the device a 'folder' that exists and can be written."
        if isinstance(error, ConnectionLost):
            tool = f"'ssh {device.ssh} true' works without a prompt" if device.ssh else ""
            advice = f"Check that {tool or 'adb devices lists it'}."
        raise as_stage_failure(Unavailable(f"{str(error).rstrip('.')}. {advice}")) from None
    except Unavailable as error:
        raise as_stage_failure(error) from None
    # A login script may print before it.
    folder = answer.output.decode().splitlines()[-1]
    if not folder.endswith(f"/{name}"):
        raise as_stage_failure(DeviceError(f"{device.address} answered '{folder}' to pwd."))
    return folder


def _remove_folder(device: RunnerDevice, folder: str, context: RunContext) -> None:
    quoted = shlex.quote(folder)
    script = f"cd {quoted} && {{ {STOP_RUNNER}; }}; cd / && rm -rf {quoted}"
    try:
        retrying(lambda: open_link(device).require(script, "clean up"))
    except OpgapError as error:
        context.logger.warning("%s is left on %s. %s", folder, device.address, error)
