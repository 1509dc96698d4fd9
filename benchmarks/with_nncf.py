"""python -m benchmarks.with_nncf TIMM_MODEL CALIBRATION_FOLDER TEST_FOLDER

The lowest SQNR of NNCF's int8, with its bias correction, simulated in PyTorch. It prints JSON.
Its own presets round fewer tensors than XNNPACK has to, so it also gets XNNPACK's quantizer.
"""

import json
import sys
from functools import partial
from pathlib import Path

import nncf
import timm
import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from nncf.experimental.torch.fx import quantize_pt2e
from PIL import Image


@torch.no_grad()
def main(name: str, *folders: str) -> None:
    model = timm.create_model(name, pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_data_config({}, model=model))
    calibration, tests = (
        [prepare(Image.open(it).convert("RGB"))[None] for it in sorted(Path(own).iterdir())]
        for own in folders
    )
    right, found = torch.cat([*map(model, tests)]), {}
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    ways = {it.name: partial(nncf.quantize, preset=it) for it in nncf.QuantizationPreset}
    ways["XNNPACK"] = partial(
        quantize_pt2e, quantizer=xnnpack.XNNPACKQuantizer().set_global(config)
    )
    for way, quantize in ways.items():
        module = torch.export.export(model, (tests[0],)).module(check_guards=False)
        quantized = quantize(module, calibration_dataset=nncf.Dataset(calibration))
        errors = torch.cat([*map(quantized, tests)]) - right
        found[way] = float(20 * (right.norm(dim=1) / errors.norm(dim=1)).log10().min())
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
