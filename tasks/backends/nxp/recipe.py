"""NXP's steps up to its IR, as source code."""

from opgap.configs.targets import NxpTarget
from opgap.tasks.backends.nxp.sdk import MANAGER, TARGETS
from opgap.tasks.backends.recipe import Recipe

_SET_UP = """\
# The fault comes before the Neutron compiler, so a description of the target stands in for the SDK.
if importlib.util.find_spec("eiq_neutron_sdk") is None:
    manager = sys.modules["{manager}"] = mock.Mock()
    compiler = manager.NeutronCompilerManager().get_compiler()
    compiler.getNeutronTarget.return_value = types.SimpleNamespace(**{target})"""
_IMPORTS = """\
from ai_edge_litert import interpreter as litert
from executorch.backends.nxp import neutron_partitioner, nxp_backend
from executorch.backends.nxp.backend.edge_program_converter import EdgeProgramToIRConverter
from executorch.backends.nxp.backend.neutron_target_spec import NeutronTargetSpec
from executorch.backends.nxp.edge_passes.neutron_edge_pass_manager import NeutronEdgePassManager
from executorch.backends.nxp.quantizer.neutron_quantizer import NeutronQuantizer
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.exir.backend.backend_details import PreprocessResult
from executorch.exir.delegate import executorch_call_delegate"""
_LOWER = """\
target = NeutronTargetSpec("{soc}")
partitioner = neutron_partitioner.NeutronPartitioner(
    nxp_backend.generate_neutron_compile_spec("{soc}"),
    target,
    post_quantization_state_dict=program.state_dict,
    preserve_ops=nxp_backend.default_preserve_ops,
)
whole = [*nxp_backend.core_aten_ops_exception_list]
config = EdgeCompileConfig(_check_ir_validity=False, _core_aten_ops_exception_list=whole)
with mock.patch.object(nxp_backend.NeutronBackend, "preprocess", lambda *_: PreprocessResult(b"")):
    edge = to_edge_transform_and_lower(program, NeutronEdgePassManager(), [partitioner], compile_config=config)"""
_RUN = '''\

class OnLiteRt(torch.fx.Interpreter):
    """Runs each delegate as NXP's IR on LiteRT's reference kernels, and the rest in PyTorch."""

    def call_function(self, function, args, kwargs):
        if function is not executorch_call_delegate:
            return super().call_function(function, args, kwargs)
        part = args[0].original_module
        ir, formats, _ = EdgeProgramToIRConverter().convert_program(copy.deepcopy(part), neutron_target_spec=target)
        lite = litert.Interpreter(model_content=ir, experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF)
        lite.allocate_tensors()
        index = {it["name"]: it["index"] for it in lite.get_input_details() + lite.get_output_details()}
        nhwc = {name for side in formats.values() for name, it in side.items() if it.name == "CHANNELS_LAST"}
        for name, x in zip(part.graph_signature.user_inputs, args[1:]):
            lite.set_tensor(index[name], (x.movedim(1, -1) if name in nhwc else x).contiguous().numpy())
        lite.invoke()
        results = {name: torch.from_numpy(lite.get_tensor(index[name])) for name in part.graph_signature.user_outputs}
        return [y.movedim(-1, 1) if name in nhwc else y for name, y in results.items()]


def run(inputs):
    return OnLiteRt(edge.exported_program().module(check_guards=False)).run(*inputs)
'''


def recipe_for(target: NxpTarget) -> Recipe:
    return Recipe(
        set_up=_SET_UP.format(manager=MANAGER, target=vars(TARGETS[target.soc])),
        imports=_IMPORTS,
        quantizer=f'quantizer = NeutronQuantizer(NeutronTargetSpec("{target.soc}"))',
        lower=_LOWER.format(soc=target.soc),
        run=_RUN,
        needs="ai-edge-litert",
    )
