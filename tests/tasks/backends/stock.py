"""Lowers `model` by each backend's documented steps, in a process that never imports opgap.

Usage: stock.py FOLDER TARGET... It writes each program to FOLDER/TARGET, and the output of one that
runs in the wheel to FOLDER/TARGET.out.
"""

import copy
import ctypes
import gc
import importlib.util
import multiprocessing
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
PROFILES = {"fp32": "TOSA-1.0+FP", "int8": "TOSA-1.0+INT"}
OUTSIDE_THE_WHEEL = "nxp", "vulkan", "tosa", "ethosu", "coreml", "any_vgf"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.side, self.head = nn.Conv2d(8, 8, 1), nn.Linear(128, 8)

    def forward(self, x):
        return self.head((self.stem(x) + self.side(x)).flatten(1))


def model():
    torch.manual_seed(0)
    return Net().eval(), (torch.randn(1, 8, 4, 4),)


def exported(precision, quantizer=None, **converting):
    from torchao import quantization
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    module, (x,) = model()
    if precision == "8da4w":
        groups = quantization.PerGroup(32)
        config = quantization.Int8DynamicActivationIntxWeightConfig(torch.int4, groups)
        quantization.quantize_(module, config)
    dtype = DTYPES.get(precision, torch.float32)
    program = torch.export.export(module.to(dtype), (x.to(dtype),))
    if quantizer is None:
        return program
    prepared = prepare_pt2e(program.module(check_guards=False), quantizer)
    prepared(x)
    return torch.export.export(convert_pt2e(prepared, **converting), (x,))


@torch.no_grad()
def lower(program, *partitioners, is_checked=True, **config):
    from executorch import exir

    checks = exir.EdgeCompileConfig(_check_ir_validity=is_checked)
    edge = exir.to_edge_transform_and_lower(
        program, partitioner=[*partitioners], compile_config=checks
    )
    return edge.to_executorch(exir.ExecutorchBackendConfig(**config)).buffer


def portable(precision):
    return lower(exported(precision))


def xnnpack(precision, **options):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer

    is_dynamic = precision == "dynamic"
    config = xnnpack_quantizer.get_symmetric_quantization_config(True, is_dynamic=is_dynamic)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    program = exported(precision, quantizer if precision in ("int8", "dynamic") else None)
    return lower(program, XnnpackPartitioner(**{"enable_bf16": precision == "bf16", **options}))


def perop(precision):
    return xnnpack(precision, per_op_mode=True, enable_bf16=True)


def vulkan(precision):
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    options = {"force_fp16": True} if precision == "fp16" else {}
    return lower(exported("fp32"), VulkanPartitioner(options))


def qnn(precision):
    if not os.environ.get("QNN_SDK_ROOT"):
        wheel = Path(importlib.util.find_spec("onnxruntime_qnn").origin).parent
        libraries = Path(sys.argv[1], precision, "lib/x86_64-linux-clang")
        libraries.parent.mkdir(parents=True)
        libraries.symlink_to(next(wheel.rglob("libQnnHtp.so")).parent)
        os.environ["QNN_SDK_ROOT"] = str(libraries.parents[1])
        for name in ("libQnnHtp.so", "libQnnSystem.so"):
            ctypes.CDLL(str(libraries / name))
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
    from executorch.backends.qualcomm.utils import utils
    from executorch.exir import ExecutorchBackendConfig

    quantizer = None
    if precision != "fp16":
        quantizer = QnnQuantizer(soc_model=QcomChipset.SM8650)
        quantizer.set_default_quant_config(QuantDtype[f"use_{precision}"], is_conv_per_channel=True)
    options = utils.generate_htp_compiler_spec(use_fp16=precision == "fp16")
    specs = utils.generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, options)
    edge = utils.to_edge_transform_and_lower_to_qnn(exported("fp32", quantizer), None, specs)
    alignment = utils.get_qnn_context_binary_alignment()
    return edge.to_executorch(ExecutorchBackendConfig(segment_alignment=alignment)).buffer


def nxp(precision):
    """Without NXP's SDK there is no .pte, so this is the IR that would go to its compiler."""
    manager = sys.modules["executorch.backends.nxp.backend.neutron_compiler_manager"] = mock.Mock()
    chip = SimpleNamespace(name="imxrt700", hwVersion=2, subsystem=False, numMacs=8)
    manager.NeutronCompilerManager().get_compiler().getNeutronTarget.return_value = chip
    from executorch.backends.nxp import nxp_backend
    from executorch.backends.nxp.backend.edge_program_converter import EdgeProgramToIRConverter
    from executorch.backends.nxp.edge_passes.neutron_edge_pass_manager import NeutronEdgePassManager
    from executorch.backends.nxp.neutron_partitioner import NeutronPartitioner, NeutronTargetSpec
    from executorch.backends.nxp.quantizer.neutron_quantizer import NeutronQuantizer
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
    from executorch.exir.backend.backend_details import PreprocessResult

    spec, converted = NeutronTargetSpec("imxrt700"), []

    def convert(partition, _):
        converter = EdgeProgramToIRConverter()
        converted.append(
            converter.convert_program(copy.deepcopy(partition), neutron_target_spec=spec)[0]
        )
        return PreprocessResult(b"")

    program = exported(precision, NeutronQuantizer(spec))
    partitioner = NeutronPartitioner(
        nxp_backend.generate_neutron_compile_spec("imxrt700"),
        spec,
        post_quantization_state_dict=program.state_dict,
        preserve_ops=nxp_backend.default_preserve_ops,
    )
    whole = nxp_backend.core_aten_ops_exception_list
    config = EdgeCompileConfig(_check_ir_validity=False, _core_aten_ops_exception_list=whole)
    with mock.patch.object(nxp_backend.NeutronBackend, "preprocess", convert):
        to_edge_transform_and_lower(
            program, NeutronEdgePassManager(), [partitioner], compile_config=config
        )
    return b"".join(converted)


def arm(precision, spec):
    from executorch.backends.arm.quantizer import get_symmetric_quantization_config
    from executorch.backends.arm.util._factory import create_partitioner, create_quantizer

    config = get_symmetric_quantization_config(is_per_channel=True)
    quantizer = create_quantizer(spec).set_global(config) if precision == "int8" else None
    program, partitioner = exported(precision, quantizer), create_partitioner(spec)
    return lower(program, partitioner, is_checked=False, extract_delegate_segments=False)


def tosa(precision):
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec

    return arm(precision, TosaCompileSpec(PROFILES[precision]))


def vgf(precision):
    from executorch.backends.arm.vgf import VgfCompileSpec

    return arm(precision, VgfCompileSpec(PROFILES[precision]))


def any_vgf(precision):
    """Its usual profile has both floats and integers."""
    from executorch.backends.arm.vgf import VgfCompileSpec

    return arm(precision, VgfCompileSpec())


def ethosu(precision):
    from executorch.backends.arm.ethosu import EthosUCompileSpec

    return arm(precision, EthosUCompileSpec("ethos-u55-128"))


def openvino(precision):
    from executorch.backends.openvino import OpenvinoPartitioner, OpenVINOQuantizer
    from executorch.exir.backend.compile_spec_schema import CompileSpec

    quantizer = OpenVINOQuantizer() if precision == "int8" else None
    program = exported(precision, quantizer, fold_quantize=False)
    return lower(program, OpenvinoPartitioner([CompileSpec("device", b"CPU")]))


def coreml(precision):
    from executorch.backends.apple.coreml.compiler import CoreMLBackend
    from executorch.backends.apple.coreml.partition import CoreMLPartitioner

    partitioner = CoreMLPartitioner(compile_specs=CoreMLBackend.generate_compile_specs())
    return lower(exported("fp32"), partitioner, is_checked=False)


def run(program, x):
    from executorch.runtime import Runtime

    # isort: split
    import executorch.kernels.quantized  # noqa: F401

    (output,) = Runtime.get().load_program(program).load_method("forward").execute([x])
    return output.view(torch.uint8).numpy().tobytes()


def write(target):
    backend, precision = target.split("-")
    program = globals()[backend](precision)
    Path(sys.argv[1], target).write_bytes(program)
    if backend not in OUTSIDE_THE_WHEEL:
        dtype = DTYPES.get(precision, torch.float32) if backend != "qnn" else torch.float32
        Path(sys.argv[1], f"{target}.out").write_bytes(run(program, model()[1][0].to(dtype)))
    assert "opgap" not in sys.modules


if __name__ == "__main__":
    gc.disable()
    importlib.import_module("executorch.exir")
    torch.set_num_threads(1)
    for target in sys.argv[2:]:
        # Each in a process of its own, since QNN numbers tensors on from one program to the next.
        child = multiprocessing.get_context("fork").Process(target=write, args=[target])
        child.start()
        child.join()
        assert child.exitcode == 0
