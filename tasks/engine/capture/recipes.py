"""Lowers a model by a user's ExportRecipe, with ExecuTorch's own driver."""

from opgap.configs.errors import SettingError
from opgap.configs.foreign_targets import OwnTarget
from opgap.configs.sources import Source
from opgap.configs.targets import FORWARD
from opgap.tasks.compat.pytorch import pytree
from opgap.tasks.engine.export.exporting import Export
from opgap.tasks.engine.model.user_code import function_in, import_source
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.saving import dynamic_shapes_of


def lower_by_recipe(target: OwnTarget, made: Export, data: ModelData) -> None:
    from executorch.export import ExportRecipe, export

    source = Source.parse(str(target.recipe))
    function = function_in(import_source(str(source), str(target.import_path)), source)
    if not isinstance(recipe := function(), ExportRecipe):
        raise SettingError(
            f"{source.function}() returned {type(recipe).__name__}. It must return an"
            " executorch.export.ExportRecipe."
        )
    eager, program, sizing = made.eager[FORWARD], made.programs[FORWARD], data.facts.sizing
    args, kwargs = eager.signature.nest(eager.signature.example)
    is_flat = not kwargs and all(map(pytree.tree_is_leaf, args))
    # It exports with the first of its examples, and calibrates on all of them.
    samples = data.calibration(sizing.traced if sizing else None)
    export(
        eager.module if is_flat else program.module(check_guards=False),
        [tuple(sample[0].inputs) for sample in samples],
        recipe,
        dynamic_shapes=dynamic_shapes_of(program),
    )
