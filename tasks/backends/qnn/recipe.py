"""Qualcomm's own entry points, as source code."""

from opgap.configs.qnn_sdk import LIBRARIES, LIBRARY_FOLDER
from opgap.configs.targets import QnnTarget
from opgap.tasks.backends.recipe import Recipe

_SET_UP = f"""\
# Without QNN_SDK_ROOT, ExecuTorch would download an SDK. Qualcomm's wheel has the same libraries.
if not os.environ.get("QNN_SDK_ROOT"):
    wheel = Path(importlib.util.find_spec("onnxruntime_qnn").origin).parent
    sdk = tempfile.TemporaryDirectory()
    os.environ["QNN_SDK_ROOT"] = sdk.name
    Path(sdk.name, "lib").mkdir()
    Path(sdk.name, "{LIBRARY_FOLDER}").symlink_to(next(wheel.rglob("{LIBRARIES[0]}")).parent)
for library in {LIBRARIES}:
    ctypes.CDLL(str(Path(os.environ["QNN_SDK_ROOT"], "{LIBRARY_FOLDER}", library)))"""
_IMPORTS = """\
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import utils as qnn"""
_QUANTIZER_IMPORT = (
    "\nfrom executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype"
)
_OWN_PARTITIONER = """\
# In place of to_edge_transform_and_lower_to_qnn(), which takes no partitioner:
from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext
from executorch.backends.qualcomm.utils.utils import qnn_edge_config
program = get_qnn_pass_manager_cls()().transform_for_export_pipeline(program)
passes = get_qnn_pass_manager_cls()().get_to_edge_transform_passes(
    program, compiler_specs=compiler_specs
)
with QnnManagerContext({"forward": compiler_specs}):
    edge = to_edge_transform_and_lower(
        program, passes, [partitioner], compile_config=qnn_edge_config()
    )"""


def recipe_for(target: QnnTarget) -> Recipe:
    soc = f"QcomChipset.{target.soc}"
    return Recipe(
        set_up=_SET_UP,
        imports=_IMPORTS + _QUANTIZER_IMPORT * target.is_quantized,
        quantizer=f"quantizer = QnnQuantizer(soc_model={soc})\nquantizer.set_default_quant_config("
        f"QuantDtype.use_{target.precision}, is_conv_per_channel={target.per_channel})",
        lower=f"htp = qnn.generate_htp_compiler_spec(use_fp16={not target.is_quantized})\n"
        f"specs = qnn.generate_qnn_executorch_compiler_spec({soc}, htp)\n"
        "edge = qnn.to_edge_transform_and_lower_to_qnn(program.module(), samples[0], specs)",
        own_partitioner=_OWN_PARTITIONER,
        needs="a QNN SDK in QNN_SDK_ROOT, or else onnxruntime-qnn",
    )
