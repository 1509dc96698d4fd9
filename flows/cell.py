"""What happens to one cell."""

from opgap.configs.foreign_targets import ImportedDump
from opgap.configs.sweep import Cell
from opgap.tasks.searches.fixed_sizes import SIZES
from opgap.tasks.searches.locate.alone import ALONE
from opgap.tasks.searches.locate.diagnosis import CRASH
from opgap.tasks.searches.locate.steps import STEPS
from opgap.tasks.searches.locate.taps import TAPS
from opgap.tasks.stages.driver import IMPORT_TASKS, STAGE_TASKS, Task


def tasks_of(cell: Cell) -> tuple[Task, ...]:
    """The six stages, and then the searches. Each runs only if it is due."""
    stages = IMPORT_TASKS if isinstance(cell.target, ImportedDump) else STAGE_TASKS
    return *stages, TAPS, STEPS, SIZES, ALONE, CRASH
