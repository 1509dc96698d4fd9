"""The options of ExecuTorch's two config classes that a target can set."""

import re
from dataclasses import dataclass
from itertools import starmap
from typing import Any, Literal

from opgap.configs.rules import Names
from opgap.configs.schema import Count, Settings


class EdgeOptions(Settings):
    """Of EdgeCompileConfig."""

    check_ir_validity: bool | None = None
    skip_dim_order: bool | None = None
    core_aten_ops_exception_list: Names | None = None
    preserve_ops: Names | None = None

    def arguments(self) -> dict[str, Any]:
        given = self.model_dump(exclude_none=True).items()
        return {name if name == "preserve_ops" else f"_{name}": value for name, value in given}


class BackendOptions(Settings):
    """Of ExecutorchBackendConfig."""

    do_quant_fusion_and_const_prop: bool | None = None
    extract_delegate_segments: bool | None = None
    external_constants: bool | None = None
    remove_view_copy: bool | None = None
    run_reinplace_pass: bool | None = None
    emit_stacktrace: bool | None = None
    emit_mutable_buffer_names: bool | None = None
    segment_alignment: Count | None = None
    constant_tensor_alignment: Count | None = None
    delegate_alignment: Count | None = None
    share_mutable_buffers: bool | None = None
    """Of its MemoryPlanningPass."""

    def arguments(self) -> dict[str, Any]:
        given = self.model_dump(exclude_none=True)
        return given | {"emit_mutable_buffer_names": True} if self.share_mutable_buffers else given


def argument_code(name: str, value: object) -> str:
    code = f"{name}={value!r}"
    return f"memory_planning_pass=MemoryPlanningPass({code})" if name == SHARED_STATE.name else code


@dataclass(frozen=True)
class NeededOption:
    """One without which ExecuTorch refuses or breaks some programs, and how that shows."""

    section: Literal["edge_compile_config", "backend_config"]
    name: str
    value: bool
    symptom: str

    @property
    def code(self) -> str:
        is_edge = self.section == "edge_compile_config"
        kind = "EdgeCompileConfig" if is_edge else "ExecutorchBackendConfig"
        options = (EdgeOptions if is_edge else BackendOptions).model_validate(
            {self.name: self.value}
        )
        return f"{kind}({', '.join(starmap(argument_code, options.arguments().items()))})"

    @property
    def setting(self) -> str:
        return f"{self.section}: {{{self.name}: {str(self.value).lower()}}}"


SHARED_STATE = NeededOption(
    "backend_config", "share_mutable_buffers", True, "share_mutable_buffers"
)
NEEDED_OPTIONS = (
    SHARED_STATE,
    NeededOption(
        "edge_compile_config",
        "_check_ir_validity",
        False,
        r"SpecViolationError|_check_ir_validity|mismatched dtypes",
    ),
    NeededOption(
        "backend_config",
        "do_quant_fusion_and_const_prop",
        True,
        r"Missing out variants:.*(torchao::|embedding)",
    ),
)


def needed_options(failure: str) -> list[NeededOption]:
    return [option for option in NEEDED_OPTIONS if re.search(option.symptom, failure)]
