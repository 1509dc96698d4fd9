"""What opgap needs of torch that has no public name."""

from operator import attrgetter
from typing import Any

import torch

# Defines the operators of a quantized .pt2, which does not load without them.
import torch.ao.quantization.fx._decomposed

# torch's own ways to take an operator apart.
from torch._decomp import decomposition_table, get_decompositions

# What export raises for a size that it cannot keep dynamic.
from torch._dynamo.exc import UserError

# The module that export gives a node which has none.
from torch._export.passes._node_metadata_hook import _EMPTY_NN_MODULE_STACK_KEY as NO_MODULE
from torch._export.utils import _get_shape_env_from_gm
from torch._export.verifier import TrainingIRVerifier

# A node that opgap adds needs a fake value of the graph's own mode.
from torch._guards import detect_fake_mode
from torch._library import custom_ops, simple_registry

# The types of a node's target and of its traced value.
from torch._ops import OpOverload, OpOverloadPacket, _OpNamespace, _Ops
from torch._subclasses.fake_tensor import FakeTensor

# Gives a call's arguments the names that `dynamic_shapes` goes by.
from torch.export.dynamic_shapes import _combine_args as combine_args
from torch.fx.experimental import symbolic_shapes

# The base of every batch norm.
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

# Nested arguments have to be flattened as export does it.
from torch.utils import _pytree as pytree

# To see each kernel that an operator calls, and to know torchao's quantized weights.
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

# The bounds of a size such as 2*n.
from torch.utils._sympy.value_ranges import bound_sympy

# A symbolic size's value in the example. It was renamed in torch 2.12.
example_size = (
    getattr(symbolic_shapes, "optimization_hint", None) or vars(symbolic_shapes)["hint_int"]
)
# Whether a tensor's strides leave no gaps, with no guard on a symbolic size. Renamed in 2.11.
is_non_overlapping_and_dense_or_false = (
    getattr(torch._prims_common, "is_non_overlapping_and_dense_or_false", None)
    or vars(torch._prims_common)["is_non_overlapping_and_dense"]
)
OPERATOR_NAMESPACES = _Ops, _OpNamespace
# How often a tensor was written, even with the values that it had.
version_of = attrgetter("_version")
# A module's own tables, with their empty and repeated entries, to be changed with no hook.
children_of, parameters_of, buffers_of = map(attrgetter, ("_modules", "_parameters", "_buffers"))
# A hook's handle removes it only from the module that it was put on, and not from a copy.
forward_pre_hooks_of = attrgetter("_forward_pre_hooks")


def schema_of(target: Any) -> Any:
    """An operator's arguments and results, with what it writes to. None for any other function."""
    return getattr(target, "_schema", None)


def aten_operator(target: Any) -> Any:
    """The one behind an operator of the edge dialect."""
    return target._op


def forget_example(program: Any) -> None:
    """Its example and guards name the user's classes, without which it could not be loaded."""
    program._guards_code, program._example_inputs = [], None


def verify_as_aten(program: Any) -> None:
    """torch saves no program whose verifier is ExecuTorch's."""
    program._verifiers = [TrainingIRVerifier]


def forget_derived_sizes(program: Any) -> None:
    """Loading files a size such as 2*n among the symbols, where later passes trip over it."""
    if environment := _get_shape_env_from_gm(program.graph_module):
        for expression in [key for key in environment.var_to_range if not key.is_Symbol]:
            del environment.var_to_range[expression]


def definition_of(operator: str) -> tuple[str, str | None]:
    """A text with the files that register a custom operator, and its function's module."""
    fake = simple_registry.singleton.find(operator).fake_impl.kernel
    defined = custom_ops.OPDEFS.get(operator)
    places = f"{torch._C._dispatch_dump(operator)}\n{fake.source if fake else ''}"
    return places, defined._init_fn.__module__ if defined else None
