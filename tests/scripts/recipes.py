from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.recipes.xnnpack_recipe_types import XNNPackRecipeType
from executorch.export import ExportRecipe, LoweringRecipe

from tests.scripts.passes import CheapGates


def int8():
    return ExportRecipe.get_recipe(XNNPackRecipeType.PT2E_INT8_STATIC_PER_CHANNEL)


def with_a_wrong_pass():
    passes = [lambda method, program: [CheapGates()]]
    lowering = LoweringRecipe(partitioners=[XnnpackPartitioner()], edge_transform_passes=passes)
    return ExportRecipe(lowering_recipe=lowering)


def no_recipe():
    return "xnnpack"
