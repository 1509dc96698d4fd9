"""A backend's steps as source code, for scripts that run without opgap."""

from dataclasses import dataclass

WRITE = 'pte = FOLDER / "model.pte"\npte.write_bytes(edge.to_executorch().buffer)'
LOAD = 'run = Runtime.get().load_program(pte).load_method("forward").execute'
INITIALIZING = 'ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([""])])'
"""The pass takes parts of names, and every name has the empty one."""
INITIALIZING_IMPORTS = (
    "from executorch.exir import ExecutorchBackendConfig",
    "from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass",
)


@dataclass(frozen=True)
class Recipe:
    imports: str = "from executorch.exir import to_edge_transform_and_lower"
    set_up: str = ""
    """What has to run before those imports."""
    quantizer: str = ""
    """Sets `quantizer`."""
    lower: str = "edge = to_edge_transform_and_lower(program)"
    """Sets `edge` from `program`."""
    run: str = f"{WRITE}\n{LOAD}"
    """Sets `run`, which takes a sample and returns the outputs."""
    own_partitioner: str = ""
    """Sets `edge` with a user's `partitioner`, where the usual entry point takes none."""
    needs: str = ""
    """Besides torch and ExecuTorch."""


def lowering_with(partitioner: str) -> str:
    return f"edge = to_edge_transform_and_lower(program, partitioner=[{partitioner}])"
