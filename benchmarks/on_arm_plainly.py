"""Runs a program on ExecuTorch's Arm build, with nothing of opgap's on either side."""

import os
import pickle
import shlex
import subprocess
from collections.abc import Callable, Sequence

import torch

VARIABLE = "ARM_PYTHON"
"""It holds the command that starts Python on the core."""
_LOOP = """
import pickle, sys, numpy
from executorch.runtime import Runtime
method = Runtime.get().load_program(pickle.load(sys.stdin.buffer)).load_method("forward")
while sys.stdin.buffer.peek():
    outputs = method.execute(pickle.load(sys.stdin.buffer))
    pickle.dump([numpy.array(it) for it in outputs], sys.stdout.buffer)
    sys.stdout.buffer.flush()
"""


def load_on_arm(program: bytes) -> Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]:
    command = [*shlex.split(os.environ[VARIABLE]), "-c", _LOOP]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdin and process.stdout  # noqa: PT018
    questions, answers = process.stdin, process.stdout
    pickle.dump(program, questions)

    def execute(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        pickle.dump([it.numpy() for it in inputs], questions)
        questions.flush()
        return [*map(torch.from_numpy, pickle.load(answers))]

    return execute
