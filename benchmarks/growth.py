"""What a night, a second one and one more photo add to the store."""

import shutil
from pathlib import Path

import yaml

from benchmarks.measuring import HERE, measure_sweep, print_table

_PHOTOS = HERE.parent / "configs/samples/photos"
_KINDS = {".pte": "shipped programs", ".parquet": "tables"}


def grow_store(folder: Path) -> None:
    model = {"source": "timm:resnet18.a1_in1k", "inputs": "photos"}
    model["calibration"] = str(_PHOTOS / "calibration")
    file, store = folder / "growth.yaml", folder / "store"
    file.write_text(
        yaml.safe_dump({"models": [model], "targets": ["xnnpack-fp32", "xnnpack-int8"]})
    )
    (folder / "photos").mkdir()

    def night(photo: str) -> list[str]:
        shutil.copy(_PHOTOS / "test" / photo, folder / "photos")
        before = {*store.rglob("*")}
        measure_sweep(file, "--store", store)
        added = [it for it in store.rglob("*") if it.is_file() and it not in before]
        groups = [[it for it in added if it.suffix == suffix] for suffix in _KINDS]
        groups += [[it for it in added if it.suffix not in _KINDS], added]
        return [f"{sum(it.stat().st_size for it in group) / 1e6:.1f} MB" for group in groups]

    nights = ("one photo", "cat.jpg"), ("unchanged", "cat.jpg"), ("one more photo", "coffee.jpg")
    headings = "night", *_KINDS.values(), "other", "added in all"
    print_table(headings, [[name, *night(photo)] for name, photo in nights])
