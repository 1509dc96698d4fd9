"""The known cases on every supported release, each beside bare ExecuTorch of that release."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

import opgap
from opgap.artifacts.report.schema import CellReport
from opgap.artifacts.report.wording import verdict_text
from opgap.configs.environments import Environment
from opgap.tasks.workers.environments import toolchain_of

HERE = Path(__file__).parent
CASES = HERE.parent / "tests/models/cases.py"
RELEASES = "1.0.1", "1.1.0", "1.2.0", "1.3.1", "1.4.1", "1.5.1", "1.6.0"
TARGETS = "portable-fp32", "xnnpack-fp32"
MODELS = """
healthy fractional_resize clamp_then_relu wrapped_index prelu_on_sequence grey_channels_last
ceil_mode_pool truncating_division pool_without_stride gated_product only_views only_unit_pool
only_inverse_permutes cropped_by_padding wide_sum
""".split()  # noqa: SIM905


def compare_releases(folder: Path) -> None:
    environments = {it: {"packages": [f"executorch=={it}"]} for it in RELEASES}
    models = [f"{CASES}:{it}" for it in MODELS]
    sweep = {"environments": environments, "models": models, "targets": [*TARGETS]}
    (folder / "sweep.yaml").write_text(yaml.safe_dump(sweep | {"search_s": 0, "taps": "failing"}))
    run = opgap.run_sweep(folder / "sweep.yaml", store=folder / "store")
    names = [f"{model}/{target}" for model in MODELS for target in TARGETS]
    with ThreadPoolExecutor(2) as threads:
        bare = dict(
            zip(RELEASES, threads.map(_bare, RELEASES, [names] * len(RELEASES)), strict=True)
        )
    print(f"| cell | {' | '.join(RELEASES)} |\n{'|---' * (len(RELEASES) + 1)}|")
    for name in names:
        print(
            f"| {name} | {' | '.join(verdict_text(run.cell(f'{name}@{it}')) for it in RELEASES)} |"
        )
    pairs = [(run.cell(f"{name}@{it}"), bare[it][name]) for name in names for it in RELEASES]
    wrong = [f"{cell.name} (bare: {db})" for cell, db in pairs if not _agrees(cell, db)]
    print(
        f"\n{len(pairs) - len(wrong)} of {len(pairs)} agree with bare ExecuTorch.", *wrong, sep="\n"
    )


def _bare(release: str, names: list[str]) -> dict[str, float | None]:
    python = toolchain_of(Environment(packages=(f"executorch=={release}",)), "", print).python
    command = [python, "-I", str(HERE / "bare.py"), str(CASES), *names]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return dict(json.loads(it) for it in lines if it.startswith('["'))


def _agrees(cell: CellReport, bare_db: float | None) -> bool:
    if bare_db is None:
        return cell.verdict == "error"
    return cell.verdict == ("pass" if bare_db >= cell.limit_db else "gap")
