"""The flags and files of Qualcomm's qnn_executor_runner, on the wheel's runtime and the emulator.

The real one cannot be built without the SDK's headers.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import torch

from opgap.tasks.backends.qnn.sdk import load_libraries
from opgap.tasks.devices.host import Host
from opgap.tasks.devices.ports import read_ports

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("model_path", "input_list_path", "output_folder_path"):
    parser.add_argument(f"--{flag}", type=Path, required=True)
parser.add_argument("--method_index", choices=["0"])
parser.add_argument("--iteration", choices=["1"])
flags = parser.parse_args()

assert Path(os.environ["ADSP_LIBRARY_PATH"], "libQnnHtpV73Skel.so").read_text() == "hexagon-v73"
assert Path(os.environ["LD_LIBRARY_PATH"].split(":")[0], "libQnnHtpV73Stub.so").exists()
load_libraries()
session, ports = Host().open(flags.model_path), read_ports(flags.model_path, "forward")[0]
for number, line in enumerate(flags.input_list_path.read_text().splitlines()):
    files = zip(ports, line.split(" "), strict=True)
    inputs, start = [port.decode(Path(it).read_bytes(), None) for port, it in files], time.time()
    outputs = session.call("forward", inputs).outputs
    took = (time.time() - start) * 1000
    print(f"1 inference took {took:f} ms, avg {took:f} ms", file=sys.stderr)
    for index, output in enumerate(outputs):
        file = flags.output_folder_path / f"output_{number}_{index}.raw"
        file.write_bytes(output.view(torch.uint8).numpy().tobytes())
print("Total 1 inference took 0.000001 ms, avg 0.000001 ms", file=sys.stderr)
