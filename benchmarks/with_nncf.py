"""python -m benchmarks.with_nncf TIMM_MODEL CALIBRATION_FOLDER TEST_FOLDER

The lowest SQNR of NNCF's int8, with its bias correction, simulated in PyTorch. It prints JSON.
"""

import json
import sys
from pathlib import Path

import nncf
import timm
import torch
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
    for preset in nncf.QuantizationPreset:
        module = torch.export.export(model, (tests[0],)).module(check_guards=False)
        quantized = nncf.quantize(module, nncf.Dataset(calibration), preset=preset)
        errors = torch.cat([*map(quantized, tests)]) - right
        found[preset.name] = float(20 * (right.norm(dim=1) / errors.norm(dim=1)).log10().min())
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
