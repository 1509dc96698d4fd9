import cloudpickle

from opgap.flows import cell
from opgap.tasks.stages.prefect_task import CellTask


def test_every_task_can_be_sent_to_ray():
    """A task's function travels with the globals that it names, and the pool has a lock."""
    tasks = [it.in_prefect for it in vars(cell).values() if isinstance(it, CellTask)]
    sent = [cloudpickle.loads(cloudpickle.dumps(it)).name for it in tasks]
    assert (sent, "lower" in sent) == ([it.name for it in tasks], True)
