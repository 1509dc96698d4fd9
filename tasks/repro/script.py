"""Puts a model's source and a backend's recipe together as one script."""

import re
from collections.abc import Sequence

from opgap.configs.targets import Target
from opgap.tasks.backends.recipe import INITIALIZING, INITIALIZING_IMPORTS, Recipe

TENSORS = "tensors.pt"
WRONG = "WRONG"
_STANDARD_MODULES = {
    "copy": "import copy",
    "ctypes": "import ctypes",
    "importlib": "import importlib.util",
    "math": "import math",
    "operator": "import operator",
    "os": "import os",
    "sys": "import sys",
    "tempfile": "import tempfile",
    "types": "import types",
    "mock": "from unittest import mock",
}
_QUANTIZE = """\
{quantizer}
prepared = prepare_pt2e(program.module(), quantizer)
for inputs in saved["calibration"]:
    prepared(*inputs)
program = torch.export.export(convert_pt2e(prepared), samples[0]{dynamic})"""
_COMPARE = f'''\
def is_wrong(expected, actual):
    if expected.shape != actual.shape:
        print(f"expected shape {{list(expected.shape)}}, actual {{list(actual.shape)}}")
        return True
    right, wrong = expected.double().flatten(), actual.double().flatten()
    same = (right == wrong) | (right.isnan() & wrong.isnan())
    error = torch.where(same, 0, right - wrong).abs().nan_to_num(torch.inf, torch.inf)
    sqnr = 20 * torch.log10(right.nan_to_num(0, 0, 0).norm() / error.norm())
    if same.all() or (expected.is_floating_point() and sqnr >= LIMIT_DB):
        return False
    differing = int((~same).sum())
    print(f"SQNR {{sqnr:.1f}} dB. {{differing}} of {{len(same)}} elements differ. The furthest:")
    for place in error.argsort(descending=True)[: min(5, differing)]:
        index = [int(part) for part in torch.unravel_index(place, expected.shape)]
        print(f"  {{index}}: expected {{right[place]:.6g}}, actual {{wrong[place]:.6g}}")
    return True


results = [(wanted, run(inputs)[-len(wanted) :]) for inputs, wanted in zip(samples, expected)]
if any(is_wrong(*pair) for wanted, got in results for pair in zip(wanted, got)):
    sys.exit("{WRONG}: the lowered program disagrees with PyTorch.")
print("The lowered program agrees with PyTorch.")'''


def write_script(
    target: Target, recipe: Recipe, model: str, dynamic_shapes: Sequence[str], limit_db: float
) -> str:
    """`dynamic_shapes` has torch.export's entry for each input, as source."""
    dynamic = ", dynamic_shapes=shapes" if set(dynamic_shapes) - {"None"} else ""
    steps = ['model, samples = Model().eval(), saved["samples"]']
    steps += ["expected = [Model().eval()(*inputs) for inputs in samples]"]
    if target.casts_to_half:
        cast = "tuple(x.half() if x.is_floating_point() else x for x in inputs)"
        steps += [f"model, samples = model.half(), [{cast} for inputs in samples]"]
    steps += [f"shapes = [{', '.join(dynamic_shapes)}]"] if dynamic else []
    steps += [f"program = torch.export.export(model, samples[0]{dynamic})"]
    imports = recipe.imports.splitlines()
    imports += ["from executorch.runtime import Runtime"] if "Runtime." in recipe.run else []
    if target.is_quantized:
        steps += [_QUANTIZE.format(quantizer=recipe.quantizer, dynamic=dynamic)]
        imports += [
            "from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e"
        ]
    if target.is_quantized or "quantized_decomposed" in model:
        imports += ["import executorch.kernels.quantized"]
    run = recipe.run
    if target.initialize_buffers:
        imports += INITIALIZING_IMPORTS
        run = run.replace("to_executorch()", f"to_executorch({INITIALIZING})")
    paragraphs = [
        f"{recipe.set_up}\n" if recipe.set_up else "",
        "\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line))),
        f"\nLIMIT_DB = {limit_db:g}\nFOLDER = Path(__file__).parent\n"
        f'saved = torch.load(FOLDER / "{TENSORS}", weights_only=True)\nweights = saved["weights"]',
        f"\n\n{model}\n\n",
        "\n".join([*steps, recipe.lower, run]).rstrip(),
        f"\n\n{_COMPARE}",
    ]
    body = "\n".join(filter(None, paragraphs))
    used = [
        line
        for name, line in _STANDARD_MODULES.items()
        if re.search(rf"(?<![\w.]){name}\.\w", body)
    ]
    standard = sorted([*used, "from pathlib import Path"], key=lambda it: (it[0] == "f", it))
    needs = f", and {recipe.needs}" if recipe.needs else ""
    title = f"A fault of ExecuTorch on {target.backend}, in {target.precision}."
    head = f'"""{title}\n\nIt needs torch and ExecuTorch{needs}.\n"""\n'
    return "\n".join([head, *standard, f"\nimport torch{chr(10) * bool(recipe.set_up)}", body, ""])
