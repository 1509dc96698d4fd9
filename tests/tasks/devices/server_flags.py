"""The flags of ExecuTorch's executor_runner, with --server_mode, on the wheel's runtime.

The wheel does not have that program. Like a release build, this logs nothing.
"""

import argparse
import os
import sys
from pathlib import Path

from opgap.tasks.devices import board_runner

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("model_path", "method_name", "inputs", "output_file"):
    parser.add_argument(f"--{flag}")
parser.add_argument("--num_executions", type=int, default=1)
parser.add_argument("--server_mode", action="store_true")
parser.set_defaults(input_shapes="", data_path=None, library=[], cpu_threads=1)
flags, sys.stderr = parser.parse_args(), Path(os.devnull).open("w")  # noqa: SIM115
content = Path(flags.model_path).read_bytes()
loaded = board_runner._loader(flags, content)()
for _ in sys.stdin if flags.server_mode else [""]:
    board_runner._call(loaded, content, flags)
