import codecs
import os
import subprocess
import sys

import pytest

from opgap import ConfigError
from opgap.configs.loading import Request
from opgap.configs.sweep import Sweep

GOOD = """\
name: nightly
models:
  - source: models.py:encoder
    inputs: données/x.npy
    expect: {xnnpack-int8: gap}
targets:
  - xnnpack-fp32
  - {backend: xnnpack, precision: int8, per_channel: false, min_sqnr_db: 1e1}
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "models.py").touch()
    (tmp_path / "données").mkdir()
    (tmp_path / "données/x.npy").touch()

    def load(text, **arguments):
        file = tmp_path / "sweep.yaml"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return Request(file=str(file), **arguments).load()

    return load


def test_a_sweep_gives_cells_with_limits_and_expectations(load, tmp_path):
    sweep = load(GOOD)
    assert [(cell.name, cell.limit_db(), cell.expected) for cell in sweep.cells()] == [
        ("encoder/xnnpack-fp32", 60, "pass"),
        ("encoder/xnnpack-int8", 10, "gap"),
    ]
    assert sweep.models[0].inputs == (tmp_path / "données/x.npy",)
    assert sweep.targets[1].per_channel is False


def test_a_stored_sweep_opens_after_its_files_are_gone(load, tmp_path):
    sweep = load(GOOD)
    (tmp_path / "données/x.npy").unlink()
    assert Sweep.model_validate_json(sweep.model_dump_json()) == sweep


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + GOOD.encode(),
        GOOD.encode("utf-16"),
        GOOD.replace("\n", "\r\n"),
        GOOD.replace("xnnpack", "XNNPACK").replace("models:", "Models:").replace("false", "No"),
        GOOD.replace("données/", "donne\u0301es\\"),
        f"---\n{GOOD}...\n",
        GOOD.replace("données/x.npy", "DONNE\u0301ES/X.NPY"),
    ],
)
def test_the_way_a_file_was_saved_does_not_matter(load, saved):
    def essence(sweep):
        return [(c.name, c.limit_db(), c.expected, c.target, c.model.inputs) for c in sweep.cells()]

    assert essence(load(saved)) == essence(load(GOOD))


def test_anchors_and_merges_work(load):
    text = "x-a: &a {max_samples: 2}\nmodels: [{<<: *a, source: a.b:c}]\ntargets: portable-fp32"
    assert load(text).models[0].max_samples == 2


def test_a_key_replaces_a_merged_one_in_another_letter_case(load):
    text = "x-a: &a {Max_Samples: 2}\nmodels: [{<<: *a, source: a.b:c, max_samples: 3}]\n"
    text += "targets: portable-fp32"
    assert load(text).models[0].max_samples == 3


def test_a_path_that_could_mean_two_files_is_refused(load, tmp_path):
    (tmp_path / "données/X.npy").touch()
    assert load(GOOD).models[0].inputs[0].name == "x.npy"
    with pytest.raises(ConfigError, match=r"could mean 'X\.npy' and 'x\.npy'"):
        load(GOOD.replace("x.npy", "X.NPY"))


def test_a_number_may_have_an_exponent(load):
    fields = "max_samples: 1e3, dims: {n: [2, 1.28E2]}, shapes: {x: [1e1, n]}, sizes: [1e2]"
    sweep = load(f"timeout_s: 1e-3\ntargets: portable-fp32\nmodels: [{{source: a.b:c, {fields}}}]")
    (model,) = sweep.models
    assert (sweep.timeout_s, model.max_samples, model.sizes) == (0.001, 1000, (100,))
    assert (model.dims, model.shapes) == ({"n": (2, 128)}, {"x": (10, "n")})


def test_a_neighbour_whose_name_is_no_utf8_does_not_spoil_the_message(load, tmp_path):
    (tmp_path / os.fsdecode(b"moddls\xe8.py")).touch()
    with pytest.raises(ConfigError, match="does not exist"):
        load(GOOD.replace("models.py", "moddls.py"))


@pytest.mark.parametrize(
    ("line", "megabytes"),
    [("", 2048), ("memory_gb: 2", 512), ("memory_gb: 64", 2048), ("tap_memory_mb: 4096", 4096)],
)
def test_the_budget_for_taps_is_the_targets_the_sweeps_or_follows_the_limit(load, line, megabytes):
    cells = load(f"{line}\n{GOOD.replace('1e1', '9, tap_memory_mb: 7')}").cells()
    assert [cell.tap_bytes >> 20 for cell in cells] == [megabytes, 7]


def test_a_file_without_an_end_is_refused():
    with pytest.raises(ConfigError, match="may have 1,000,000 bytes"):
        Request(file="/dev/zero").load()


def test_the_most_specific_limit_wins(load):
    text = """
    min_sqnr_db: {fp32: 70, fp16: 33}
    models: [m:plain, {source: "m:fussy", min_sqnr_db: {xnnpack-fp32: 90}}]
    targets: [xnnpack-fp32, {backend: portable, min_sqnr_db: 80}, xnnpack-fp16, xnnpack-int8]
    """
    assert [cell.limit_db() for cell in load(text).cells()] == [70, 80, 33, 20, 90, 80, 33, 20]


@pytest.mark.parametrize(
    ("old", "new", "parts"),
    [
        ("inputs:", "input:", ["line 4", "models[0].input", "Did you mean 'inputs'?"]),
        ("targets:", "targts:", ["line 6", "Did you mean 'targets'?"]),
        ("- xnnpack-fp32", "- xnpack-fp32", ["line 7", "Did you mean 'xnnpack-fp32'?"]),
        ("precision: int8", "precision: int4", ["line 8", "precision", "Did you mean 'int8'?"]),
        ("per_channel", "per_chanel", ["line 8", "Did you mean 'per_channel'?"]),
        ("backend:", "backnd:", ["line 8", "Did you mean 'backend'?"]),
        ("precision: int8", "precision: fp16", ["line 8", "only applies to precision int8"]),
        ("1e1", "high", ["line 8", "min_sqnr_db", "should be a valid number", "'high'"]),
        ("models.py", "modls.py", ["line 3", "source", "Did you mean 'models.py'?"]),
        ("models.py:encoder", "models.py", ["line 3", "name the function"]),
        ("models.py:encoder", "tim:resnet18.a1_in1k", ["line 3", "Did you mean 'timm:'?"]),
        ("x.npy", "y.npy", ["line 4", "does not exist", "Did you mean 'x.npy'?"]),
        ("{xnnpack-int8:", "{xnnpack-int9:", ["line 5", "Did you mean 'xnnpack-int8'?"]),
        (": gap", ": gapp", ["line 5", "Did you mean 'gap'?"]),
        ("name: nightly", "name: !env NAME", ["line 1", "no tags such as '!env'"]),
        ("name: nightly", "name: !!python/name:os.system", ["line 1", "'!!python/name"]),
        ("name: nightly", "name:\u00a0nightly", ["Line 1 has a no-break space"]),
        ("models.py:encoder", "models.py: encoder", ["line 3", "quote a value"]),
        ("name: nightly", "workers: 1.5e0", ["line 1", "valid integer"]),
        ("name: nightly", "taps: failed", ["line 1", "Did you mean 'failing'?"]),
        ("name: nightly", "name: a\nname: b", ["line 2", "already set on line 1"]),
        ("  - xnnpack-fp32", "\t- xnnpack-fp32", ["line 7", "not tabs"]),
        ("- xnnpack-fp32", "- xnnpack-int8", ["line 8", "two targets", "'name:'"]),
        ("targets:", "  - a.b:encoder\ntargets:", ["line 6", "two models", "'name:'"]),
        ("- xnnpack-fp32", "- {backend: vulkan, runtime: vk.so}", ["line 7", "does not exist"]),
        ("1e1", "9, device: {ssh: board}", ["line 8", "needs a 'runner'"]),
        ("1e1", "9, device: {ssh: -oProxyCommand=x, runner: r}", ["only the address"]),
        ("1e1", "9, device: {ssh: a, adb: b, runner: r}", ["Keep one"]),
        ("1e1", "9, device: {runner: r, env: {'A;B': c}}", ["no name for an environment"]),
        ("1e1", "9, devtools: true, device: r", ["opgap import"]),
        ("- xnnpack-fp32", "- {backend: qnn, soc: SM8651}", ["line 7", "Did you mean 'SM8"]),
        ("- xnnpack-fp32", "- {backend: portable, rules: {min_operators: 2}}", ["no delegate"]),
        ("1e1", "9, rules: {keep_on_cp: {ops: add}}", ["line 8", "Did you mean 'keep_on_cpu'?"]),
        ("1e1", "9, rules: {keep_on_cpu: {}}", ["line 8", "list the 'ops'"]),
        ("1e1", "9, rules: {keep_on_cpu: {ops: a, models: encodr}}", ["Did you mean 'encoder'?"]),
        ("1e1", "9, rules: {custom: models.py}", ["line 8", "file.py:function"]),
        ("    expect", "    dims: {n: [2, 8]}\n    expect", ["line 5", "no argument has 'n'"]),
        ("    expect", "    dims: {n: [8, 2]}\n    expect", ["line 5", "its least value"]),
        ("    expect", "    shapes: {x: [1, n]}\n    expect", ["line 5", "not in 'dims'"]),
        ("    expect", "    shapes: {x: [n/2]}\n    expect", ["line 5", "2*name+1"]),
        ("    expect", "    sizes: [3]\n    expect", ["line 5", "no dynamic dimension"]),
        (
            "    expect",
            "    dims: {n: [2, 8]}\n    shapes: {x: [n]}\n    sizes: [9]\n    expect",
            ["line 7", "n 9 is outside its bounds, 2 to 8"],
        ),
    ],
)
def test_a_mistake_gets_its_line_its_field_and_a_mend(load, old, new, parts):
    with pytest.raises(ConfigError) as raised:
        load(GOOD.replace(old, new))
    assert [part for part in parts if part not in str(raised.value)] == [], str(raised.value)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "empty"),
        ("- a\n- b", "is a mapping"),
        ("models: [a:b]", "'targets' is missing"),
        (b"name: caf\xe9", "UTF-8"),
        ("a: &a [*a]", "nested more than"),
        ("a: " + "[" * 5000, "nested more than"),
        (
            "a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(9)),
            "aliases expand",
        ),
        ("a: " + "[" * 900_000, "nested more than"),
        (f"a: &a {'x' * 500_000}\nb: [{'*a,' * 50}]", "aliases expand"),
        (f"a: [{'1,' * 200_001}]", "more than 200,000 values"),
        (f"models: [{'a.py:b,' * 5001}]\ntargets: [a, b]", "more than 10,000 cells"),
        ("#" * 1_000_001, "may have 1,000,000 bytes"),
    ],
    ids=lambda value: None if len(value) < 30 else "long",
)
def test_what_is_no_sweep_is_refused(load, text, reason):
    with pytest.raises(ConfigError, match=reason):
        load(text)


def test_arguments_choose_from_the_file_and_keep_its_settings(load):
    (cell,) = load(GOOD, models=["encoder"], targets=["xnnpack-int8"]).cells()
    assert (cell.expected, cell.target.per_channel) == ("gap", False)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("package.module:build", "build"),
        ("timm:resnet18.a1_in1k", "resnet18.a1_in1k"),
        ("torchvision:resnet18", "resnet18"),
        ("hf:owner/model", "owner/model"),
    ],
)
def test_default_names(source, name):
    assert Request(models=[source]).load().cells()[0].name == f"{name}/xnnpack-fp32"


def test_the_shipped_sweeps_load_without_torch_or_prefect():
    script = (
        "import sys, opgap.cli.main, opgap.api, opgap.configs.loading as loading;"
        "print([len(loading.Request(file=name).load().cells()) for name in sys.argv[1:]],"
        " {'torch', 'prefect'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, "demo", "nightly", "zoo", "zoo-backends", "zoo-cores"]
    assert subprocess.check_output(command, text=True) == "[6, 4, 12, 16, 27] set()\n"


OWN = """\
models:
  - {script: models.py, args: [--size, 3], min_sqnr_db: {fp32: 90, script-2: 5}}
  - {module: package.export}
  - models.py:encoder
targets:
  - {recipe: models.py:ours}
  - {backend: xnnpack, edge_compile_config: {_check_ir_validity: false}}
"""


def test_a_script_brings_its_own_target_and_the_others_are_crossed(load):
    sweep = load(OWN)
    names = ["encoder/ours", "encoder/xnnpack-fp32", "models/script", "export/script"]
    assert [cell.name for cell in sweep.cells()] == names
    assert (sweep.models[0].args, sweep.cells()[2].own_limit_db) == (("--size", "3"), None)
    assert sweep.targets[1].edge_compile_config.arguments() == {"_check_ir_validity": False}
    assert Sweep.model_validate_json(sweep.model_dump_json()) == sweep
    assert [cell.name for cell in load(OWN, targets=("script",)).cells()] == names[2:]
    assert [cell.name for cell in load(OWN, targets=("ours",)).cells()] == names[:1]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("module: package.export", "source: models.py:f, args: [a]", "for an export 'script'"),
        ("module: package.export", "module: a, script: models.py", "needs a 'source'"),
        ("models.py:ours", "models.py:ours, backend: qnn", "one of 'backend', 'recipe'"),
        ("models.py:ours", "timm:resnet18", "is not a recipe"),
        ("recipe: models.py:ours", "program: models.py", "no ExecuTorch program"),
        ("_check_ir_validity", "_check_ir_valid", "check_ir_validity"),
        ("backend: xnnpack", "backend: xnnpack, skip_passes: [A]", "only applies to a script"),
    ],
)
def test_a_mistake_in_ones_own_lowering_is_named(load, old, new, said):
    with pytest.raises(ConfigError, match=said):
        load(OWN.replace(old, new))


def with_metrics(text):
    return f"models:\n  - source: models.py:encoder\n    metrics: {text}\ntargets: xnnpack-int8\n"


def test_metrics_go_by_several_names_and_are_stored(load, tmp_path):
    sweep = load(with_metrics("{Top-5: {min: 0.9}, mIoU:, 'models.py:loss': {max_rise: 1e-2}}"))
    top, overlap, own = sweep.models[0].metrics.values()
    assert (top.kind, top.k, overlap.kind, overlap.has_limit) == ("top_k", 5, "mean_iou", False)
    assert (own.kind, own.lower_is_better) == (f"{tmp_path}/models.py:loss", True)
    assert Sweep.model_validate_json(sweep.model_dump_json()) == sweep


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("acuracy", "Did you mean 'accuracy'"),
        ("{accuracy: 0.01}", "max_drop: 0.01"),
        ("{accuracy: {max_drop: 2}}", "write 0.02"),
        ("{wer: {min: 0.1}}", "lower is better"),
        ("{'gone.py:iou': }", "gone.py"),
    ],
)
def test_a_wrong_metric_is_refused_with_its_line(load, text, words):
    with pytest.raises(ConfigError, match=f"line 3.*{words}"):
        load(with_metrics(text))
