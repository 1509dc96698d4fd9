"""What opgap asks of a backend's adapter.

Nothing here imports torch until it runs, so a plug-in can have its adapter beside its description.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import pkgutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from typing_extensions import Self

from opgap.artifacts.files import INSTRUCTIONS, PTD, PTE
from opgap.artifacts.report.schema import Estimates
from opgap.configs.backend_target import BackendTarget
from opgap.configs.backends import installed_backends
from opgap.configs.errors import Unavailable
from opgap.configs.precisions import FP32, Precision
from opgap.configs.targets import FORWARD
from opgap.tasks.backends.lowering import Lowering, Step, load
from opgap.tasks.compat.exir import tensor_data_of
from opgap.tasks.compat.shortcuts.switch import why_no_shortcuts
from opgap.tasks.devices.base import Device

if TYPE_CHECKING:
    from executorch.exir import EdgeProgramManager, ExecutorchProgramManager
    from executorch.exir.backend.partitioner import Partitioner
    from torch.export import ExportedProgram
    from torch.fx import GraphModule, Node

    from opgap.tasks.graphs.delegation.traits import Traits
    from opgap.tasks.graphs.encoding import NativeTensor
    from opgap.tasks.graphs.fusions import Fusions

Purpose = Literal["shipped", "tapped", "recorded"]
"""A recorded program has no taps. It comes with an ETRecord, and is run with an ETDump."""


@dataclass(frozen=True)
class Written:
    runnable: str = PTE
    """The file that the backend's device runs."""
    deployable: str | None = PTE
    has_data: bool = False
    estimates: Estimates | None = None


@dataclass(frozen=True)
class Refusals:
    """A partitioner's own reasons for the nodes of a program that it leaves out."""

    partitioner: Partitioner
    program: ExportedProgram
    reasons: dict[Node, str] = field(default_factory=dict)


class Backend:
    """ExecuTorch with no delegate. An adapter overrides what its backend does differently."""

    has_int64: ClassVar[bool] = True
    """If not, an int64 tensor inside the delegate is tapped as the int32 that it really is."""
    returns_quantized: ClassVar[bool] = True
    """If not, a tap after a quantize gets a dequantize of its own."""
    script_needs: ClassVar[str] = ""
    """What a repro script needs besides torch and ExecuTorch."""
    with_own_partitioner: ClassVar[Step | None] = None
    """For a user's script, where the backend's usual entry point takes no partitioner."""
    partitioner_arguments: ClassVar[str] = ""
    """What stands for them in `partitioner_code`."""

    def __init__(self, target: BackendTarget, purpose: Purpose, is_dynamic: bool) -> None:
        self.target, self.purpose, self.is_dynamic = target, purpose, is_dynamic
        self.method = FORWARD
        self.own_lowering: Lowering | None = None
        """The user's, which takes the place of the stock one."""
        self.natives: list[NativeTensor] = []
        """What the delegates of a recorded program dump from their inside, once it is lowered."""

    def lowering(self) -> Lowering:
        return Lowering()

    def device(self) -> Device:
        """Where a program with this backend's delegates runs."""
        from opgap.tasks.devices.host import Host

        return Host()

    def script_loader(self) -> Step:
        """How a repro script runs: (edge, a function that writes the .pte) -> run(inputs)."""
        return load

    def fusions(self) -> Fusions | None:
        return None

    @staticmethod
    def clamp_on(node: Node) -> tuple[float, float] | None:
        """The bounds of an activation that one of its passes has fused, and noted in `meta`."""
        return None

    @staticmethod
    def traits(partitioner: Partitioner) -> Traits | None:
        return None

    @staticmethod
    def annotate(quantizer: Any, model: GraphModule, others: Collection[Node]) -> None:
        """Lets its quantizer annotate all but some nodes. Most pass over what is annotated."""
        from torchao.quantization.pt2e.quantizer import QuantizationAnnotation
        from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

        hidden = [node for node in others if Q_ANNOTATION_KEY not in node.meta]
        for node in hidden:
            node.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(_annotated=True)
        quantizer.annotate(model)
        for node in hidden:
            node.meta.pop(Q_ANNOTATION_KEY, None)

    @staticmethod
    def precision_in(program: bytes, compile_specs: dict[str, bytes]) -> Precision:
        """What one of its delegates in a finished .pte computes in."""
        return FP32

    def noting_refusals(self, refusals: Refusals) -> AbstractContextManager[object]:
        """Around the partitioning. It fills in the reasons."""
        return contextlib.nullcontext()

    def shortcuts(self, step: str) -> AbstractContextManager[object]:
        """Patches that spare `prepare` or `to_edge` some work, and change no program."""
        return contextlib.nullcontext()

    def partitioner_code(self) -> str:
        """What stands for the user's own partitioner in lines for their script."""
        return f"{self.target.partitioner_class}({self.partitioner_arguments})"

    def write(self, edge: EdgeProgramManager, folder: Path, **config: Any) -> Written:
        return Written(has_data=write_program(self.to_executorch(edge, **config), folder))

    @functools.cached_property
    def steps(self) -> Lowering:
        """The lowering, with the options that every target has."""
        own, target = self.own_lowering or self.lowering(), self.target
        first = {
            "edge_options": target.edge_compile_config.arguments(),
            "skip_passes": target.skip_passes,
            "method": None if self.method == FORWARD else self.method,
        }
        last = {**target.backend_config.arguments()}
        last |= {"do_quant_fusion_and_const_prop": True} if target.overrides_an_embedding else {}
        last |= {"skip_passes": target.skip_passes} if target.skip_passes else {}
        last |= {"initialize_buffers": True} if target.initialize_buffers else {}
        return replace(
            own,
            to_edge=partial(own.to_edge, **{name: value for name, value in first.items() if value}),
            to_executorch=partial(own.to_executorch, **last),
        )

    def for_method(self, name: str) -> Self:
        """Each method is lowered on its own, as far as `to_executorch`."""
        other, own = type(self)(self.target, self.purpose, self.is_dynamic), self.own_lowering
        other.method, other.own_lowering = name, own and own.by_method.get(name, own)
        return other

    def run_step(self, name: str, *arguments: Any, **options: Any) -> Any:
        from opgap.tasks.graphs.following import noting_the_suspect

        quicker = contextlib.nullcontext() if why_no_shortcuts() else self.shortcuts(name)
        with quicker, noting_the_suspect():
            return getattr(self.steps, name)(*arguments, **options)

    def to_edge(self, program: ExportedProgram, partitioner: Any) -> EdgeProgramManager:
        import torch

        from opgap.tasks.graphs.following import following_replacements

        options = {"generate_etrecord": True} if self.purpose == "recorded" else {}
        # With gradients on, ExecuTorch refuses a mutable buffer whose update depends on a weight.
        with torch.no_grad(), following_replacements():
            edge = self.run_step("to_edge", program, partitioner, **options)
            return functools.reduce(lambda edge, step: step(edge), self.steps.passes, edge)

    def to_executorch(self, edge: EdgeProgramManager, **config: Any) -> ExecutorchProgramManager:
        import torch

        with torch.no_grad():
            return self.run_step("to_executorch", edge, **config)


def write_program(lowered: ExecutorchProgramManager, folder: Path) -> bool:
    """Returns whether it has external weights."""
    with (folder / PTE).open("wb") as file:
        lowered.write_to_file(file)
    handles = {
        method: {
            at: [*filter(None, it if isinstance(it, list) else [it])] for at, it in own.items()
        }
        for method, own in lowered.debug_handle_map.items()
    }
    (folder / INSTRUCTIONS).write_text(json.dumps(handles))
    # Its own way to write them names the files itself.
    if files := [*tensor_data_of(lowered).values()]:
        with (folder / PTD).open("wb") as file:
            (files[0] if len(files) == 1 else _joined(files)).write_to_file(file)
    return bool(files)


def _joined(files: Sequence[Any]) -> Any:
    """The Python runtime takes only one .ptd."""
    from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer

    serializer = FlatTensorSerializer()
    whole, *others = map(serializer.deserialize, files)
    for other in others:
        for name, entry in other.named_data.items():
            place = len(whole.buffers) + entry.buffer_index
            whole.named_data[name] = replace(entry, buffer_index=place)
        whole.buffers += other.buffers
    return serializer.serialize(whole)


def load_adapter(kind: type[BackendTarget]) -> type[Backend]:
    for module, package in kind.needs.items():
        if importlib.util.find_spec(module) is None:
            raise Unavailable(f"The module {module} is missing. Run: pip install '{package}'")
    try:
        if kind.set_up:
            kind.set_up()
    except ImportError as error:
        raise Unavailable(str(error)) from error
    try:
        adapter: type[Backend] = pkgutil.resolve_name(kind.adapter)
    # A vendor's package of another age may fail in any way.
    except Exception as error:
        release = f"ExecuTorch {metadata.version('executorch')}"
        said = str(error).partition(" (/")[0].rstrip(".")
        raise Unavailable(f"The backend does not load in {release}: {said}.") from error
    return adapter


def load_backend(
    target: BackendTarget, purpose: Purpose = "shipped", is_dynamic: bool = False
) -> Backend:
    return load_adapter(type(target))(target, purpose, is_dynamic)


def adapters_for(value: object, attribute: str) -> Iterator[type[Backend]]:
    """Of the backends whose `attribute` names its class, or else the nearest base class."""
    backends = installed_backends().values()
    for kind in type(value).__mro__:
        yield from (load_adapter(it) for it in backends if getattr(it, attribute) == kind.__name__)
