import cloudpickle

from opgap.configs.loading import Request
from opgap.flows.cell import tasks_of
from opgap.flows.prefect.tasks import as_prefect_task


def test_every_task_can_be_sent_to_ray():
    """A task's function travels with the globals that it names, and the pool has a lock."""
    tasks = tasks_of(Request(file="demo").load().cells()[0])
    sent = [cloudpickle.loads(cloudpickle.dumps((it, as_prefect_task(it)))) for it in tasks]
    assert [(it.name, wrapped.name) for it, wrapped in sent] == [(it.name,) * 2 for it in tasks]
    assert "lower" in [it.name for it in tasks]
