"""Follows a model through export and quantization, to know the float program behind any other."""

import contextlib
import copy
import sys
import uuid
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.fx import GraphModule

from opgap.tasks.compat import patches
from opgap.tasks.compat.pytorch import children_of, forward_pre_hooks_of, pytree
from opgap.tasks.engine.capture.originals import NARROW, Originals, WithoutNarrowing
from opgap.tasks.engine.capture.pickling import pickle_step
from opgap.tasks.engine.export import fingerprint
from opgap.tasks.engine.handles.recovery import Provenance
from opgap.tasks.engine.model.held import HeldState
from opgap.tasks.engine.model.provenance import copy_origins, stamp_origins
from opgap.tasks.engine.model.state import state_restored
from opgap.tasks.graphs.operators import arguments, call_nodes, has_delegates, is_training
from opgap.tasks.graphs.tags import ORIGIN, get_tag, set_tag
from opgap.tasks.graphs.tensors import dtype_name

_ROOT, _QUANTIZATION = "opgap_root", "opgap_quantization"
_MOST_CALIBRATION_CALLS = 64


@dataclass
class Root:
    """A model as it was first exported, before any quantization or cast."""

    program: ExportedProgram
    eager: torch.nn.Module | None
    input_dtype: str | None = None
    """What the script has cast its float32 inputs to."""
    has_replaced_layers: bool = False
    loose_passes: list[str] = field(default_factory=list)
    """Those that were called on its graph before any lowering."""
    held: HeldState | None = None

    def follow_into_eval_mode(self, lowered: ExportedProgram) -> None:
        """QAT exports a model in training mode, and ships it in eval mode."""
        training = [*filter(is_training, call_nodes(self.program.graph_module))]
        if not training or any(map(is_training, call_nodes(lowered.graph_module))):
            return
        for node in training:
            for index, name in enumerate(arguments(node)):
                if name in ("train", "training"):
                    node.update_arg(index, False)
        self.program.graph_module.recompile()
        if self.eager is not None:
            self.eager.eval()


@dataclass
class Quantization:
    quantizer: bytes | None
    """None if it cannot be repeated, as when it was trained."""
    convert: bytes | None = None
    calibration: list[Any] = field(default_factory=list)
    """The args and kwargs of each call."""
    hook: Any = None


class Exports:
    """Each method that takes an `original` stands in for that function."""

    def __init__(
        self, reference: ExportedProgram | None = None, originals: Originals | None = None
    ) -> None:
        """With a `reference`, every export is one of that model."""
        self._reference, self._originals = reference, originals or Originals()
        self._roots: dict[str, Root] = {}
        self._quantizations: dict[str, Quantization] = {}

    def export(self, original: Any, mod: Any, *args: Any, **kwargs: Any) -> Any:
        # Export leaves its traces in them, as a call would.
        held = HeldState(mod if isinstance(mod, torch.nn.Module) else torch.nn.Module())
        program = original(mod, *args, **kwargs)
        is_delegated = has_delegates(program.graph_module)
        if self.root_behind(program.graph_module) and not is_delegated:
            return program
        with undisturbed(), held.as_it_was():
            if is_delegated:
                plain = self._undelegated(self._originals.of(mod))
                exported = original(plain, *args, **kwargs)
                is_graph = any(isinstance(it, GraphModule) for it in plain.modules())
                root = self.new_root(exported, None if is_graph else plain)
                self._roots[_mark(program.graph_module, _ROOT)] = root
            elif isinstance(mod, GraphModule | torch.jit.ScriptModule):
                self.new_root(program, None)
            elif not self._reference and (
                wide := self._export_in_float32(original, mod, args, kwargs)
            ):
                replaced = self._originals.replaced_in(mod)
                stamp_origins(wide.program, wide.eager)
                copy_origins(wide.program, program, replaced)
                wide.has_replaced_layers = bool(replaced)
                self._roots[_mark(program.graph_module, _ROOT)] = wide
            else:
                is_float = not self._originals.is_quantized(mod)
                self.new_root(program, self._originals.of(mod) if is_float else None)
            self.root_of(program).held = held
        return program

    def _undelegated(self, module: Any) -> Any:
        """With the float model back in place of each module that `to_backend` has made."""
        if isinstance(module, LoweredBackendModule):
            root = self.root_of(module.original_module)
            return root.program.module() if root.eager is None else root.eager
        children = children_of(module)
        children.update(
            {name: self._undelegated(it) for name, it in children.items() if it is not None}
        )
        return module

    def _export_in_float32(self, export: Any, mod: Any, args: Any, kwargs: Any) -> Root | None:
        """None for a model that is as it was, or that cannot be had as it was."""
        tensors = [it for it in pytree.tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor)]
        dtypes = {it.dtype for it in tensors if it.is_floating_point()}
        weights = {it.dtype for it in (*mod.parameters(), *mod.buffers())}
        # A program's float inputs are cast all alike.
        if len(dtypes) < 2 and not {*dtypes, *weights}.isdisjoint(NARROW):
            wide = pytree.tree_map_only(torch.Tensor, _widened, (args, kwargs))
            input_dtype = next(map(dtype_name, dtypes & {*NARROW}), None)
            with undisturbed():
                eager = self._originals.in_float32(mod)
                program = export(eager, *wide[0], **wide[1])
                # Export alone accepts some mixed dtypes that no kernel does.
                given, named = copy.deepcopy(program.example_inputs)
                with state_restored(eager), torch.no_grad():
                    eager(*given, **named)
                return Root(program, eager, input_dtype)
            with undisturbed(), WithoutNarrowing():
                program = export(self._originals.in_float32(mod), *wide[0], **wide[1])
                return Root(program, None, input_dtype)
        if self._originals.is_quantized(mod):
            with undisturbed():
                eager = self._originals.of(mod)
                return Root(export(eager, *args, **kwargs), eager)
        return None

    def load(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        program = original(*args, **kwargs)
        with undisturbed():
            self.root_of(program)
        return program

    def loose_pass(
        self, original: Any, graph_pass: Any, module: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(module, GraphModule) and (root := self.root_behind(module)):
            root.loose_passes.append(type(graph_pass).__name__)
        return original(graph_pass, module, *args, **kwargs)

    def quantize_weights(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        with self._originals.noting_changes(model):
            return original(model, *args, **kwargs)

    def prepare(self, original: Any, model: Any, quantizer: Any, *args: Any, **kwargs: Any) -> Any:
        noted = Quantization(None)
        with contextlib.ExitStack() as undo:
            with undisturbed():
                undo.enter_context(self._keeping_origins(model, quantizer, noted, original))
            prepared = original(model, quantizer, *args, **kwargs)

        noted.hook = prepared.register_forward_pre_hook(
            lambda *it: _note_call(noted, *it), with_kwargs=True
        )
        self._quantizations[_mark(prepared, _QUANTIZATION)] = noted
        return prepared

    def quantize_at_once(
        self, original: Any, model: Any, quantizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """A cure repeats it as prepare_pt2e and convert_pt2e."""
        noted = Quantization(None)
        with undisturbed():
            options = {name: it for name, it in kwargs.items() if name == "fold_quantize"}
            noted = Quantization(pickle_step(quantizer), pickle_step(((), options)))
        # A plain function, which the copy that is calibrated shares.
        with model.register_forward_pre_hook(
            lambda *it: _note_call(noted, *it), with_kwargs=True
        ) as hook:
            quantized = original(model, quantizer, *args, **kwargs)
        forward_pre_hooks_of(quantized).pop(hook.id, None)
        self._quantizations[_mark(quantized, _QUANTIZATION)] = noted
        return quantized

    def convert(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if noted := self.quantization_of(model):
            # By its id, since this may be a copy of the prepared module.
            forward_pre_hooks_of(model).pop(noted.hook.id, None)
            with undisturbed():
                noted.convert = pickle_step((args, kwargs))
        return original(model, *args, **kwargs)

    def root_of(self, program: ExportedProgram) -> Root:
        """A program that was not seen before is its own."""
        return self.root_behind(program.graph_module) or self.new_root(program, None)

    def root_behind(self, module: GraphModule) -> Root | None:
        return self._roots.get(self._key(module, _ROOT, self._roots))

    def quantization_of(self, module: GraphModule) -> Quantization | None:
        return self._quantizations.get(self._key(module, _QUANTIZATION, self._quantizations))

    def untag_foreign_nodes(self, program: ExportedProgram) -> None:
        """A pass may have put in nodes from another export, such as that of a pattern."""
        key = self._key(program.graph_module, _ROOT, self._roots)
        for node in call_nodes(program.graph_module):
            if get_tag(node, _ROOT) not in (key, None):
                set_tag(node, ORIGIN, None)

    def new_root(self, program: ExportedProgram, eager: Any) -> Root:
        if reference := self._reference:
            copy_origins(reference, program)
            eager = None
        else:
            stamp_origins(program, eager)
            reference = snapshot(program)
        root = self._roots[_mark(program.graph_module, _ROOT)] = Root(reference, eager)
        return root

    def _keeping_origins(
        self, model: Any, quantizer: Any, noted: Quantization, prepare: Any
    ) -> Any:
        if "qat" not in prepare.__name__ and not self.quantization_of(model):
            noted.quantizer = pickle_step(quantizer)
        root = self.root_behind(model)
        if not (root and root.program.example_inputs):
            return contextlib.nullcontext()
        inputs = root.program.example_inputs
        if dtype := root.input_dtype:
            inputs = pytree.tree_map_only(torch.Tensor, partial(_cast, dtype), inputs)
        known = Provenance(model, pytree.tree_leaves(inputs))

        def keep_origins(transform: Any, module: GraphModule) -> Any:
            module = transform(module)
            with undisturbed():
                known.restore(module)
            return module

        return patches.TRANSFORM_FOR_ANNOTATION.around(keep_origins, on=quantizer)

    @staticmethod
    def _key(module: GraphModule, tag: str, known: Container[str]) -> str:
        keys = Counter(key for node in call_nodes(module) if (key := get_tag(node, tag)) in known)
        return max(keys, key=keys.__getitem__, default="")


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """What opgap does in the user's process draws none of its random numbers, and never ends it."""
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except Exception as error:
        print(f"opgap could not follow a step: {type(error).__name__}: {error}", file=sys.stderr)


def snapshot(program: ExportedProgram) -> ExportedProgram:
    """Passes change a graph in place. The weights are shared."""
    shared = {id(weight): weight for weight in fingerprint.weights(program)}
    # An example may be another method's output, and torch copies no tensor with a history.
    examples = (it for it in pytree.tree_leaves(program.example_inputs) if torch.is_tensor(it))
    made = copy.deepcopy(program, shared | {id(it): _copied(it) for it in examples if it.grad_fn})
    # Copying renames a node such as `input`, and the signature would no longer fit.
    for ours, theirs in zip(made.graph.nodes, program.graph.nodes, strict=True):
        ours.name = theirs.name
    made.graph_module.recompile()
    return made


def _note_call(noted: Quantization, module: Any, *given: Any) -> None:
    if len(noted.calibration) < _MOST_CALIBRATION_CALLS:
        noted.calibration.append(pytree.tree_map_only(torch.Tensor, _copied, given))


def _mark(module: GraphModule, tag: str) -> str:
    """Unique, since a saved program may have the marks of an earlier run."""
    key = uuid.uuid4().hex
    for node in call_nodes(module):
        set_tag(node, tag, key)
    return key


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in NARROW else tensor


def _cast(dtype: str, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(getattr(torch, dtype)) if tensor.is_floating_point() else tensor


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()
