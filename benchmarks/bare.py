"""A model through ExecuTorch's documented steps, in any environment and with nothing of opgap's.

Usage: bare.py FILE FUNCTION/TARGET... It prints a line of JSON for each.
"""

import json
import multiprocessing
import runpy
import sys
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime


def sqnr_db(build: Any, target: str, found: Any) -> None:
    model, inputs = build()
    partitioners = [XnnpackPartitioner()] if target.startswith("xnnpack") else None
    edge = to_edge_transform_and_lower(torch.export.export(model, inputs), partitioner=partitioners)
    content = edge.to_executorch().buffer
    (actual,) = Runtime.get().load_program(content).load_method("forward").execute(inputs)
    expected = model(*inputs).detach().double()
    found.value = min(float(20 * torch.log10(expected.norm() / (expected - actual).norm())), 200)


if __name__ == "__main__":
    torch.set_num_threads(1)
    functions, forking = runpy.run_path(sys.argv[1]), multiprocessing.get_context("fork")
    for cell in sys.argv[2:]:
        name, _, target = cell.partition("/")
        # Apart, since a backend may abort.
        found = forking.Value("d")
        child = forking.Process(target=sqnr_db, args=(functions[name], target, found))
        child.start()
        child.join()
        print(json.dumps([cell, None if child.exitcode else found.value]), flush=True)
