"""What happens to one cell."""

from opgap.configs.sweep import Cell
from opgap.tasks.searches.fixed_sizes import SIZES
from opgap.tasks.searches.locate.alone import ALONE
from opgap.tasks.searches.locate.diagnosis import CRASH
from opgap.tasks.searches.locate.steps import STEPS
from opgap.tasks.searches.locate.taps import TAPS
from opgap.tasks.searches.passes.task import PASSES
from opgap.tasks.stages.driver import Task, stages_of


def tasks_of(cell: Cell) -> tuple[Task, ...]:
    """The six stages, and then the searches. Each runs only if it is due."""
    return *stages_of(cell), TAPS, STEPS, SIZES, ALONE, CRASH, PASSES
