"""Puts a model's source and a backend's steps together as one script."""

from collections.abc import Iterator, Sequence

from opgap.configs.cores import CORES
from opgap.tasks.backends.base import Backend
from opgap.tasks.backends.lowering import Step
from opgap.tasks.backends.step_source import StepSource

TENSORS = "tensors.pt"
WRONG = "WRONG"
_RESET = """\
for name, buffer in prepared.named_buffers():
    buffer.copy_(weights.get(name, buffer))"""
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


def script_needs(backend: Backend) -> str:
    """Besides torch and ExecuTorch."""
    if cpu := backend.target.cpu:
        return f"an Arm {CORES[cpu].title}, or ARM_PYTHON set to a command that emulates one"
    return backend.script_needs


def write_script(
    backend: Backend,
    loader: Step,
    model: str,
    dynamic_shapes: Sequence[str],
    limit_db: float,
    quantizes: bool,
    imports: Sequence[str],
) -> tuple[str, dict[str, bytes]]:
    """With the files that its steps read. `dynamic_shapes` is as for torch.export, in source."""
    target, source = backend.target, StepSource()
    needs = f", and {own}" if (own := script_needs(backend)) else ""
    needs += ", and cloudpickle" if backend.own_lowering else ""
    title = f"A fault of ExecuTorch on {target.backend}, in {target.precision}."
    modules = ["math", "operator", "sys"]
    used = [f"import {it}" for it in modules if it == "sys" or f"{it}." in model]
    head = [f'"""{title}\n\nIt needs torch and ExecuTorch{needs}.\n"""\n', *used]
    paragraphs = [
        "\n".join(
            [*head, "from pathlib import Path\n\nimport torch", *(f"import {it}" for it in imports)]
        )
    ]
    if set_up := type(target).set_up:
        call = source.call(set_up)
        paragraphs += [source.take(), call]
    steps = "\n".join(_steps(backend, source, dynamic_shapes, quantizes, ".copy_(" in model))
    steps += f"\nrun = {source.call(loader, 'edge', 'write_program')}"
    constants = (
        f"LIMIT_DB = {limit_db:g}\nFOLDER = Path(__file__).parent\n"
        f'saved = torch.load(FOLDER / "{TENSORS}", weights_only=True)\nweights = saved["weights"]'
    )
    return "\n\n\n".join(
        [*paragraphs, source.take(), constants, model, steps, _COMPARE]
    ) + "\n", source.files


def _steps(
    backend: Backend,
    source: StepSource,
    dynamic_shapes: Sequence[str],
    quantizes: bool,
    has_state: bool,
) -> Iterator[str]:
    target, steps, call = backend.target, backend.steps, source.call
    yield from ["torch.set_grad_enabled(False)"] * has_state
    yield 'model, samples = Model().eval(), saved["samples"]'
    yield "eager = Model().eval()"
    yield "expected = [[it.detach().clone() for it in eager(*inputs)] for inputs in samples]"
    if dtype := target.casts_to:
        cast = f"tuple(x.to(torch.{dtype}) if x.is_floating_point() else x for x in inputs)"
        yield f"model, samples = model.to(torch.{dtype}), [{cast} for inputs in samples]"
    dynamic = ", dynamic_shapes=shapes" if set(dynamic_shapes) - {"None"} else ""
    yield from [f"shapes = [{', '.join(dynamic_shapes)}]"] if dynamic else []
    yield f"program = torch.export.export(model, samples[0]{dynamic})"
    if quantizes and steps.quantize_weights:
        yield f"module = program.module()\n{call(steps.quantize_weights, 'module')}"
        yield f"program = torch.export.export(module, samples[0]{dynamic})"
    elif quantizes and steps.quantizer:
        yield "module = program.module(check_guards=False)"
        yield f"prepared = {call(steps.prepare, 'module', call(steps.quantizer))}"
        yield 'for inputs in saved["calibration"]:\n    prepared(*inputs)'
        yield from [_RESET] * has_state
        converted = call(steps.convert, "prepared")
        yield f"program = torch.export.export({converted}, samples[0]{dynamic})"
    partitioner = call(steps.partitioner, "program") if steps.partitioner else "None"
    yield f"edge = {call(steps.to_edge, 'program', partitioner)}"
    yield from (f"edge = {call(step, 'edge')}" for step in steps.passes)
    yield "\n\ndef write_program():"
    yield f'    (FOLDER / "model.pte").write_bytes({call(steps.to_executorch, "edge")}.buffer)'
    yield '    return FOLDER / "model.pte"\n\n'
