"""The state in which a flow run ends, when something else than its results decides that."""

import re
from collections.abc import Callable

from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.exceptions import Pause
from prefect.states import Cancelled, Failed, Suspended

from opgap.configs.errors import OpgapError
from opgap.flows.observer import OBSERVER
from opgap.tasks.stages.context import RunCancelled

_FLAG = re.compile(
    r"(?<![\w-])--(model|target|cell|inputs|calibration|prompts|tokens|devtools|store|fail-on|python)\b"
)


def this_flow_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context and context.flow_run  # noqa: PT018
    return context.flow_run


def ending(work: Callable[[], State[None]], if_cancelled: str = "") -> State[None]:
    """As states: for what is raised, Prefect logs a traceback, and Ctrl-C is a crash."""
    try:
        return work()
    except KeyboardInterrupt as signal:
        return Cancelled(message="Stopped with Ctrl-C.", data=OBSERVER.get() and signal)
    except RunCancelled as error:
        _leave_if_paused()
        return Cancelled(message=if_cancelled or str(error))
    except (OpgapError, OSError) as error:
        return Failed(message=_for_whoever_started_it(str(error)), data=error)


def _leave_if_paused() -> None:
    """With no state of its own, since it may already have been resumed in another process."""
    flow_run_id = this_flow_run().id
    with get_client(sync_client=True) as client:
        state = client.read_flow_run(flow_run_id).state
        if state is None or state.is_cancelling() or state.is_final():
            return
        if state.is_paused() and not state.state_details.pause_reschedule:
            # Resume would count on this process.
            client.set_flow_run_state(flow_run_id, Suspended(), force=True)
    raise Pause(state=state)


def _for_whoever_started_it(message: str) -> str:
    """The UI has parameters, and no flags."""

    def parameter(flag: re.Match[str]) -> str:
        return f"'{flag[1].replace('-', '_')}{'s' * (flag[1] in ('model', 'target', 'cell'))}'"

    return message if OBSERVER.get() else _FLAG.sub(parameter, message)
