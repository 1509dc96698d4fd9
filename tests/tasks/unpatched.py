"""Partitions and lowers cells again, with no shortcut, and prints the path of each .pte."""

import sys

from opgap.artifacts.reading import StoredRun
from opgap.artifacts.runs import RunFolder
from opgap.artifacts.store import Store
from opgap.tasks.backends import xnnpack
from opgap.tasks.lower.job import build_shipped
from opgap.tasks.partition.job import partition

if __name__ == "__main__":
    del xnnpack.Xnnpack.to_edge
    xnnpack.xnnpack_quantizer_utils._do_annotate_conv_bn = xnnpack._annotate_conv_bn
    store = Store.at(sys.argv[1])
    for run_id, name in zip(sys.argv[2::2], sys.argv[3::2], strict=True):
        run = RunFolder.find(store, run_id)
        index = StoredRun(run).index_of(name)
        target, done = run.header().sweep.cells()[index].target, run.progress(index)
        plan = partition(store, f"plan/{run_id}", target, done.export, done.handles, None)
        built = build_shipped(store, f"program/{run_id}", target, done.export, plan)
        print(store.path(built, built.runnable))
