"""Real backends, with the weights of the module `side` negated just before the lowering."""

from opgap.tasks.backends.arm import targets as arm
from opgap.tasks.backends.openvino.target import OpenVinoTarget
from opgap.tasks.graphs.fusions import is_convolution
from opgap.tasks.graphs.operators import call_nodes, module_path


def negate_weights(program, node):
    source = node.args[1]
    while source.op != "placeholder":
        source = source.args[0]
    signature = program.graph_signature
    name = {**signature.inputs_to_buffers, **signature.inputs_to_parameters}[source.name]
    weights = program.state_dict[name]
    weights.data = weights.data.clamp(min=-127).neg()


def __getattr__(name):
    """The adapter of one of the targets below. Only a worker may import the real one."""
    from opgap.tasks.backends.base import load_adapter

    if not name.startswith("Adapter"):
        raise AttributeError(name)

    class Planted(load_adapter(TARGETS[name.removeprefix("Adapter")].__base__)):
        def to_edge(self, program, partitioner):
            for node in call_nodes(program.graph_module):
                if is_convolution(node) and module_path(node) == "side":
                    negate_weights(program, node)
            return super().to_edge(program, partitioner)

    return Planted


class Tosa(arm.TosaTarget):
    adapter = f"{__name__}:Adaptertosa"


class EthosU(arm.EthosUTarget):
    adapter = f"{__name__}:Adapterethosu"


class Vgf(arm.VgfTarget):
    adapter = f"{__name__}:Adaptervgf"


class OpenVino(OpenVinoTarget):
    adapter = f"{__name__}:Adapteropenvino"


TARGETS = {"tosa": Tosa, "ethosu": EthosU, "vgf": Vgf, "openvino": OpenVino}
