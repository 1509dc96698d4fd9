"""What opgap needs of ExecuTorch's runtime that has no public name, or differs between releases."""

import inspect
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from executorch.extension.pybindings import portable_lib
from executorch.runtime import Method, Runtime

# A forked worker has none of its parent's threads, and a timing needs one for each core.
reset_threadpool = portable_lib._unsafe_reset_threadpool

# Before 1.6, every output is copied.
_CAN_LEND_OUTPUTS = "clone_outputs" in inspect.signature(Method.execute).parameters
WITHOUT_COPIES = {"clone_outputs": False} if _CAN_LEND_OUTPUTS else {}
# Before 1.5, only the older binding takes external weights.
_TAKES_DATA = "data_path" in inspect.signature(Runtime.load_program).parameters


def load_program(program: Path | bytes, data_path: Path | None = None, **options: Any) -> Any:
    if data_path is None or _TAKES_DATA:
        data = {"data_path": data_path} if data_path else {}
        return Runtime.get().load_program(program, **data, **options)
    module = portable_lib._load_for_executorch(str(program), str(data_path), **options)
    return SimpleNamespace(
        method_names=module.method_names(),
        load_method=lambda name: SimpleNamespace(execute=partial(module.run_method, name)),
        write_etdump_result_to_file=module.write_etdump_result_to_file,
    )
