"""Talks to `board_runner.py --serve`. Repro scripts get a copy of these functions."""

import os
import pickle
import platform
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch


def ask(process: Any, question: Any) -> Any:
    try:
        pickle.dump(question, process.stdin)
        process.stdin.flush()
        error, answer = pickle.load(process.stdout)
    except (BrokenPipeError, EOFError, pickle.UnpicklingError):
        status = process.wait()
        how = f"died of {signal.Signals(-status).name}" if status < 0 else f"ended with {status}"
        raise ChildProcessError(f"The Arm runtime {how}.") from None
    if error:
        raise RuntimeError(error)
    return answer


def call(process: Any, method: str, inputs: Sequence[Any]) -> list[Any]:
    def packed(tensor: torch.Tensor) -> tuple[Any, ...]:
        dense = tensor.detach().clone()
        memory = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().tobytes()
        return str(dense.dtype).removeprefix("torch."), (*dense.shape,), dense.stride(), memory

    def unpacked(dtype: str, shape: Sequence[int], memory: bytearray) -> torch.Tensor:
        kind = getattr(torch, dtype)
        flat = torch.frombuffer(memory, dtype=kind) if memory else torch.empty(0, dtype=kind)
        return flat.reshape(shape)

    given = [packed(it) if isinstance(it, torch.Tensor) else it for it in inputs]
    return [unpacked(*it) if isinstance(it, tuple) else it for it in ask(process, (method, given))]


def load_on_arm(
    edge: Any, write_program: Callable[[], Any], runner: Path, python: str, flags: str
) -> Any:
    """On an Arm machine it runs natively. Elsewhere, ARM_PYTHON is the command of an emulator."""
    own = shlex.quote(sys.executable) if platform.machine() in ("aarch64", "arm64") else None
    words = shlex.split(os.environ.get("ARM_PYTHON") or own or python)
    words += [str(runner), f"--model_path={write_program()}", "--serve"]
    words += [] if own else shlex.split(flags)
    command = [*map(os.path.expanduser, words)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    ask(process, "load")
    return lambda inputs: call(process, "forward", inputs)
