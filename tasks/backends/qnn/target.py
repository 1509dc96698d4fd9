"""QNN's precisions and options."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from opgap.configs.backend_target import BackendTarget
from opgap.configs.overrides import Finer
from opgap.configs.precisions import FP16, INT8
from opgap.configs.schema import one_of
from opgap.configs.targets import Capture
from opgap.tasks.backends.qnn.sdk import LIBRARIES, LIBRARY_FOLDER, load_libraries

SOCS = """
    QCM6490 QCS9100 SA8255 SA8295 SA8540 SA8797 SAR2230P SC8380XP SC8480XP SM7675 SM8350 SM8450
    SM8475 SM8550 SM8635 SM8650 SM8750 SM8845 SM8850 SSG2115P SSG2125P SW6100 SXR1230P SXR2230P
    SXR2330P
""".split()  # noqa: SIM905


class QnnTarget(BackendTarget):
    title = "QNN"
    cpu_title = "An edge pass of QNN's, or else {},"
    adapter = "opgap.tasks.backends.qnn.adapter:Qnn"
    runner_class = "opgap.tasks.backends.qnn.runner:QnnRunner"
    set_up = load_libraries
    precisions = (FP16, *(replace(INT8, name=name) for name in ("8a8w", "16a8w", "16a4w")))
    partitioner_class = "QnnPartitioner"
    delegate_id = "QnnBackend"
    # Its own map leaves out operators with several outputs, but their names give them away.
    dumped_names = r"(?:output_(?:mutbuf_\d+_)?)?(.+)@(\d+)"
    package_to_set_up = "executorch.backends.qualcomm"
    entry_points = ("executorch.backends.qualcomm.utils.utils:to_edge_transform_and_lower_to_qnn",)
    packages = ("onnxruntime-qnn",)
    # ExecuTorch downloads Qualcomm's SDK when this is unset.
    default_environment: ClassVar = {"QNN_SDK_ROOT": ""}
    report_options = (*BackendTarget.report_options, "capture")
    float_needs_cpu = True
    has_dynamic_shapes = False

    soc: Annotated[str, one_of(*SOCS)] = "SM8650"
    per_channel: bool = True
    capture: Annotated[Literal["auto", "taps", "dump"], one_of("auto", "taps", "dump")] = "auto"

    @property
    def computes_in(self) -> str:
        return FP16.dtype

    @property
    def captures(self) -> tuple[Capture, ...]:
        if self.capture != "auto":
            return (self.capture,)
        return ("taps",) if self.device or self.lowered_by else ("taps", "dump")

    @property
    def how_to_keep_in_float(self) -> str:
        if not self.finer:
            return "Calibrate on more typical samples, or let 'opgap fix' leave layers in float."
        return (
            "Try qnn-16a8w, calibrate on more typical samples, or give the worst layers more bits"
            " with QnnQuantizer.set_submodule_qconfig_list()."
        )

    @property
    def finer(self) -> dict[str, Finer]:
        gains = {"8a8w": "Give {} 16-bit activations", "16a4w": "Give {} 8-bit weights"}
        wording = gains.get(self.precision)
        return {"16a8w": Finer({"precision": "16a8w"}, wording)} if wording else {}

    def vendor_files(self) -> Sequence[Path]:
        root = os.environ.get("QNN_SDK_ROOT")
        return [Path(root, LIBRARY_FOLDER, LIBRARIES[0])] if root else []
