"""The functions of other libraries that opgap stands in for, for the length of a block."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

changed_items = patch.dict


@dataclass(frozen=True)
class Patch:
    path: str
    """As `module:Class.name`, or else the way to it from the object that is given as `on`."""

    def around(self, hook: Callable[..., Any], on: Any = None) -> AbstractContextManager[object]:
        """`hook` gets the original function, and then its arguments."""
        original, found = self.value(on), inspect.getattr_static(*self._place(on))

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        return self.replaced(staticmethod(wrapped) if type(found) is staticmethod else wrapped, on)

    def replaced(self, value: Any, on: Any = None) -> AbstractContextManager[object]:
        return patch.object(*self._place(on), value)

    def value(self, on: Any = None) -> Any:
        return getattr(*self._place(on))

    def _place(self, on: Any) -> tuple[Any, str]:
        module, _, path = self.path.rpartition(":")
        *owners, name = path.split(".")
        return functools.reduce(
            getattr, owners, pkgutil.resolve_name(module) if module else on
        ), name


_BACKENDS = "executorch.backends"

# Export does not record where a layer was built, nor any frame that is not called `forward`.
MODULE_INIT = Patch("torch.nn:Module.__init__")
FILTER_FRAMES = Patch("torch.fx.proxy:TracerBase._filter_traceback_frames")
# Export says which size it has restricted, and not on which line.
LOG_GUARD = Patch("torch.fx.experimental.symbolic_shapes:ShapeEnv._log_guard")
# A pass's new nodes carry no trace of the operator that they replace.
REPLACE_ALL_USES = Patch("torch.fx:Node.replace_all_uses_with")
REPLACE_INPUT = Patch("torch.fx:Node.replace_input_with")
# Nor do those of a quantizer's own passes.
TRANSFORM_FOR_ANNOTATION = Patch("transform_for_annotation")
# A lowering shows no program between its passes.
EDGE_TRANSFORM = Patch("executorch.exir:EdgeProgramManager.transform")
EDGE_TO_BACKEND = Patch("executorch.exir:EdgeProgramManager.to_backend")
# A chat template takes no functions, so the date that it prints can only be set here.
CHAT_TEMPLATE_CLOCK = Patch("transformers.utils.chat_template_utils:datetime")

# Shortcuts. Each spares work whose result is known.
MAKE_EDGE_PROGRAM = Patch("executorch.exir.program._program:_gen_edge_manager_for_partitioners")
RUN_DECOMPOSITIONS = Patch("torch.export:ExportedProgram.run_decompositions")
XNNPACK_CONV_BN = Patch(
    f"{_BACKENDS}.xnnpack.quantizer.xnnpack_quantizer_utils:_do_annotate_conv_bn"
)
XNNPACK_IS_DEPRECATED_CALL = Patch(
    f"{_BACKENDS}.xnnpack.partition.xnnpack_partitioner"
    ":XnnpackPartitioner._check_if_called_from_to_backend"
)
VULKAN_PATTERN_GRAPHS = Patch("get_graphs_fn")

# These partitioners give their reasons without the nodes, or give none.
ARM_REJECT = Patch("executorch.exir.backend.utils:WhyNoPartitionReporter.report_reject")
COREML_IS_SUPPORTED = Patch(
    f"{_BACKENDS}.apple.coreml.partition.coreml_partitioner"
    ":_OperatorsSupportedForCoreMLBackend.is_node_supported"
)
COREML_LOG = Patch("log_once")
NXP_HAS_COMPUTE = Patch("_partition_contains_compute_nodes")
OPENVINO_IS_SUPPORTED = Patch(
    f"{_BACKENDS}.openvino.partitioner:OpenvinoOperatorsSupport.is_node_supported"
)
QNN_IS_SUPPORTED = Patch(
    f"{_BACKENDS}.qualcomm.partition.qnn_partitioner:QnnOperatorSupport.is_node_supported"
)
VULKAN_SKIP = Patch(
    f"{_BACKENDS}.vulkan.partitioner.vulkan_partitioner:VulkanSupportedOperators.log_skip"
)

# ExecuTorch keeps neither the graph that Vela is given nor Vela's estimates.
ETHOSU_COMPILE = Patch(f"{_BACKENDS}.arm.ethosu:EthosUBackend._compile_tosa_flatbuffer")
# OpenVINO's quantizer takes the operators to leave out only when it is made.
OPENVINO_IGNORED = Patch("_algo._ignored_scope")
# The names and layouts of the tensors in QNN's dump exist only while its graph is built.
QNN_BUILD_OPERATORS = Patch(f"{_BACKENDS}.qualcomm.qnn_preprocess:QnnBackend._build_op_wrappers")

# A script's steps are wrapped where they are defined, before any module can import them.
PROGRAM_MODULE = "executorch.exir.program._program"
# `half()` and `to()` call this on each layer, and no hook sees a cast.
MODULE_APPLY = "torch.nn.modules.module:Module._apply"

# No pass manager shows the graph between two passes, or lets one be left out.
RUN_PASS = Patch("__call__")
# A pass is given no weights. This has those of the program that it is run on.
TRANSFORM_PROGRAM = Patch(f"{PROGRAM_MODULE}:_transform_with_pass_manager")
