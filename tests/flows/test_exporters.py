"""What runs under python runs under `opgap check`, and gets the right cause."""

import json
import os
import subprocess
import sys

import pytest

from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.store.opening import open_store
from opgap.cli.cures import write_cures
from opgap.cli.terminal import RESULTS
from opgap.flows.head_start import head_start
from opgap.flows.starting import Launch
from opgap.tasks.stages.own.shared_imports import shared_imports
from opgap.tasks.workers.toolchain import Toolchain
from tests.helpers import OPGAP, ROOT, fix, opgap_command, printed, running, wait_until

pytestmark = pytest.mark.system

SCRIPTS = ROOT / "tests/scripts"
STRICT, INT8, BAD_INT8, WHOLE, BAD_WHOLE, FILES, TRAINING, DROPOUT, UNSHARED, SIZE, GRADIENTS = (
    f"kinds/script{f'-{number}' * (number > 1)}" for number in range(1, 12)
)


@pytest.fixture(scope="module")
def run(sweep):
    return sweep([{"script": str(SCRIPTS / "kinds.py")}], [], search_s=600)


@pytest.mark.parametrize("name", [STRICT, INT8, FILES, TRAINING])
def test_it_passes_with_every_operator_measured(run, name):
    cell = run.cell(name)
    assert (cell.verdict, cell.error, cell.taps_faithful) == ("pass", None, True)
    assert cell.operators.measured == cell.operators.total


def test_gradients_are_outputs(run):
    assert [it.name for it in run.cell(TRAINING).outputs] == [
        "loss",
        "gradients.layer.weight",
        "gradients.layer.bias",
    ]


def test_a_fault_between_integer_borders_is_named(run):
    (culprit, *_), cell = run.cell(BAD_INT8).culprits, run.cell(BAD_INT8)
    assert (cell.verdict, culprit.modules, culprit.fails_alone) == ("gap", ("1",), True)


def test_a_module_that_is_delegated_whole_is_compared_with_its_float_model(run):
    assert [run.cell(it).verdict for it in (WHOLE, BAD_WHOLE)] == ["pass", "gap"]


@pytest.mark.parametrize(
    ("name", "op", "cure"),
    [
        (DROPOUT, "dropout", "move_exported_model_to_eval"),
        (UNSHARED, "copy_", "share_mutable_buffers=True"),
        (SIZE, "split", "_check_ir_validity=False"),
        (GRADIENTS, "copy_", "requires_grad_(False)"),
    ],
)
def test_a_mistake_with_a_cure_of_one_line_is_the_only_culprit(run, name, op, cure):
    (culprit,) = run.cell(name).culprits
    assert (op in culprit.ops[-1], cure in culprit.advice) == (True, True)


def test_random_numbers_are_not_blamed_on_the_backend(run):
    assert [it.kind for it in run.cell(DROPOUT).steps if it.lost_them] == ["quantization"]


def test_fix_confirms_the_options(run, store):
    fixed = fix(store, run, UNSHARED, SIZE)
    for name, line in ((UNSHARED, "share_mutable_buffers=True"), (SIZE, "validity=False")):
        cell = fixed.cell(name)
        assert (cell.verdict, line in cell.cure.script_lines) == ("pass", True)
        exec(cell.cure.script_lines, {})


def test_a_script_that_only_opgap_breaks_is_opgaps_fault(sweep, tmp_path):
    (script := tmp_path / "fussy.py").write_text(
        "import sys, torch\n"
        "class Fussy(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        assert 'opgap' not in sys.modules\n"
        "torch.export.export(Fussy(), (torch.ones(1),))\n"
    )
    (cell,) = sweep([{"script": str(script)}], []).cells
    assert (cell.error.whose, "works under python" in cell.error.message) == ("opgap", True)


def test_a_command_gets_standard_input_text_and_a_metric(server, tmp_path):
    from tests.models.hub import word_tokenizer

    word_tokenizer().save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "lines.txt").write_text("the cat sat\non the mat\n")
    (command := tmp_path / "make-embedder").write_text(
        "#!/usr/bin/env python\nimport sys, torch\nfrom executorch.exir import to_edge\n"
        "model, ids = torch.nn.Embedding(int(sys.stdin.read()), 4), torch.tensor([[0, 1, 2]])\n"
        "shapes = ({1: torch.export.Dim('length', min=2, max=9)},)\n"
        "to_edge(torch.export.export(model, (ids,), dynamic_shapes=shapes)).to_executorch()\n"
    )
    command.chmod(0o700)
    (folder := tmp_path / "work").joinpath(command.name).mkdir(parents=True)
    options = "--tokenizer ../tokenizer --inputs ../lines.txt --sizes 2,7 --json".split()  # noqa: SIM905
    done = subprocess.run(
        [
            f"{sys.prefix}/bin/opgap",
            "check",
            *options,
            "--metric",
            "cosine: {min: 0.9}",
            command.name,
        ],
        input="999",
        cwd=folder,
        env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    (cell,) = json.loads(done.stdout)["cells"]
    assert (cell["verdict"], cell["inputs"]["origin"]) == ("pass", "files")
    assert [(it["name"], it["bound"]) for it in cell["metrics"]] == [("cosine", 0.9)]
    assert {2, 7} <= {length for it in cell["sizes"] for length in it["dims"].values()}
    missing = opgap_command("check", "make-nothing", cwd=folder)
    assert (missing.returncode, "no command" in missing.stderr) == (2, True)
    binary = opgap_command("check", "python", "export.py", cwd=folder)
    assert (binary.returncode, "no Python script" in binary.stderr) == (2, True)


_LIKE_PYTHON = """
import atexit, json, os, sys, tempfile, threading, time
{first}
import torch
from executorch.exir import to_edge

facts = open(sys.argv[1], "w")
loaded = [it in sys.modules for it in ("executorch.kernels.quantized", "executorch.runtime")]
seen = [torch.get_num_threads(), os.getenv("OMP_NUM_THREADS"), tempfile.gettempdir(), loaded]
print(json.dumps([*seen, sys.path, os.getcwd(), sys.stdin.read()]), file=facts)
threading.Thread(target=lambda: (time.sleep(0.5), print("thread", file=facts))).start()
atexit.register(print, "exit", file=facts)
class Own(torch.nn.Module):
    def forward(self, x):
        return x + 1
to_edge(torch.export.export(Own().eval(), (torch.randn(1, 2),))).to_executorch()
open("frozen", "w").write(str(__import__("gc").get_freeze_count() > 0))
sys.exit("It gives up.")
"""


@pytest.mark.parametrize("first", ["", "os.environ['OMP_NUM_THREADS'] = '1'"])
def test_a_script_begins_and_ends_as_under_python(server, tmp_path, first):
    (tmp_path / "export.py").write_text(_LIKE_PYTHON.format(first=first))
    options = {"cwd": tmp_path, "input": "given", "capture_output": True, "text": True}
    subprocess.run([sys.executable, "export.py", "alone"], **options)
    done = subprocess.run([OPGAP, "check", "--json", "export.py", "checked"], **options)
    passed, failed = json.loads(done.stdout)["cells"]
    assert (passed["verdict"], "status 1" in failed["error"]["message"]) == ("pass", True)
    assert (tmp_path / "checked").read_text() == (tmp_path / "alone").read_text()
    assert (tmp_path / "checked").read_text().endswith("thread\nexit\n")
    # Only a fork of the workers' imports has frozen objects.
    has_gpu = not shared_imports(script_model(tmp_path, "import torch"), Toolchain.own())
    assert (tmp_path / "frozen").read_text() == str(not (first or has_gpu))


_SPAWNS_AND_FAILS = """
import collections, multiprocessing, sys
import torch
Item = collections.namedtuple("Item", "size")
if __name__ == "__main__":
    from executorch.exir import to_edge
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        (size,) = pool.apply_async(Item, [2]).get(100)
    to_edge(torch.export.export(torch.nn.ReLU().eval(), (torch.randn(size),))).to_executorch()
    sys.excepthook = lambda *error: sys.exit(3)
    raise ValueError("too late")
"""


def test_a_script_may_spawn_and_have_a_hook_that_exits(server, tmp_path):
    (tmp_path / "export.py").write_text(_SPAWNS_AND_FAILS)
    done = opgap_command("check", "--json", "export.py", cwd=tmp_path)
    passed, failed = json.loads(done.stdout)["cells"]
    assert (passed["verdict"], "too late" in failed["error"]["message"]) == ("pass", True)


def script_model(folder, code):
    (folder / "other.py").write_text(code)
    start = Launch.of(script=["other.py"], folder=folder).start(open_store(folder / "store"))
    return start.sweep.models[0]


@pytest.mark.parametrize(
    ("code", "shared"),
    [
        ('"""Docs."""\nimport os, timm\nfrom executorch import exir', ["torch", "executorch.exir"]),
        ("import torch.nn as nn\nimport patches\nimport executorch.exir", ["torch"]),
        ("import sys\nsys.path.insert(0, 'fork')\nimport torch", []),
        ("from . import torch", []),
        ("import torchish", []),
        ("import torch\nwrong syntax", []),
    ],
)
def test_only_imports_before_the_users_own_code_are_shared(tmp_path, code, shared, monkeypatch):
    monkeypatch.setattr("opgap.tasks.stages.own.shared_imports._GPU_DEVICES", ())
    assert shared_imports(script_model(tmp_path, code), Toolchain.own()) == shared
    monkeypatch.setattr("opgap.tasks.stages.own.shared_imports._GPU_DEVICES", ["/dev/null"])
    assert shared_imports(script_model(tmp_path, code), Toolchain.own()) == []


@pytest.fixture
def slow_script(tmp_path):
    (script := tmp_path / "slow.py").write_text(
        "import time\ntry:\n    open('started', 'w')\n    time.sleep(600)\n"
        "finally:\n    print('tidied up')\n"
    )
    return script


@pytest.mark.parametrize("first", ["", "import torch"])
def test_ctrl_c_reaches_the_script_and_its_log_is_kept(server, slow_script, tmp_path, first):
    slow_script.write_text(f"{first}\n{slow_script.read_text()}")
    with running(OPGAP, "check", "--store", "store", slow_script.name, cwd=tmp_path) as check:
        printed(check, "Run .* 1 script")
        wait_until((tmp_path / "started").exists)
    (log,) = tmp_path.glob("store/runs/*/logs/*")
    assert (check.returncode, "tidied up" in log.read_text()) == (130, True)


def test_a_script_starts_without_prefect_and_stops_if_that_never_comes(slow_script, tmp_path):
    (store := open_store(tmp_path / "store")).prepare()
    start = Launch.of(script=[slow_script.name], folder=tmp_path).start(store)
    with head_start(store, start, is_last=False) as run:
        wait_until((tmp_path / "started").exists)
        assert run.is_live()
    (log,) = tmp_path.glob("store/runs/*/logs/*")
    assert (run.is_live(), "tidied up" in log.read_text()) == (False, True)


def test_operators_that_the_script_defines_are_known_without_running_it_again(sweep, tmp_path):
    script = {"script": str(SCRIPTS / "operators.py"), "import_path": str(tmp_path)}
    right, wrong = sweep([script], [], search_s=60).cells
    assert (right.verdict, wrong.verdict) == ("pass", "gap")
    assert (wrong.culprits[0].pass_name, "waved" in wrong.culprits[0].ops[0]) == ("Replace", True)
    assert (tmp_path / "ran.txt").read_text() == "once"


def test_every_way_of_taking_tokens_gives_the_text_of_a_plain_loop(sweep, tmp_path):
    import torch

    from tests.models.language import PROMPTS, WORDS, save_llama
    from tests.scripts.decoders import END, Attending

    def text_after(prompt):
        ids, model, said = [*map(WORDS.index, f"user {prompt} bot".split())], Attending(), []
        while len(said) < 9 and END not in said:
            said.append(int(model(torch.tensor([ids + said]))[0, -1].argmax()))
        return " ".join(WORDS[it] for it in said if it != 1)

    script = {"script": str(SCRIPTS / "decoders.py"), "args": "--all"}
    script |= {"tokenizer": str(save_llama(tmp_path) / "tokenizer.json")}
    script |= {"generate": {"prompts": str(tmp_path / "prompts.txt"), "tokens": 9}}
    *cells, fixed = sweep([script], []).cells
    texts = tuple(map(text_after, PROMPTS))
    assert [(it.verdict, it.generation.device_text) for it in cells] == [("pass", texts)] * 4
    assert [[state.name for state in it.state] for it in cells] == [["cache"]] * 3 + [[]]
    # The sampler's example is all zeros, and no prompt reaches it.
    assert [it.method for it in cells[2].calls].count("sampler") == 4
    assert "takes exactly 3 token(s), and has no cache" in fixed.error.message


def test_sizes_whose_outputs_are_huge_are_tried_only_when_asked_for(sweep, tmp_path):
    (script := tmp_path / "wide.py").write_text(
        "import torch\nfrom executorch.exir import to_edge\n"
        "shapes, x = ({0: torch.export.Dim('rows', max=100_000)},), torch.randn(3, 2)\n"
        "program = torch.export.export(torch.nn.Linear(2, 20_000), (x,), dynamic_shapes=shapes)\n"
        "to_edge(program).to_executorch()\n"
    )
    models = [{"script": str(script)}, {"script": str(script), "name": "asked", "sizes": [500]}]
    bounded, asked = sweep(models, []).cells
    assert [max(it.dims["input.0"] for it in cell.sizes) for cell in (bounded, asked)] == [48, 500]
    assert any("one call returns 7,629 MB" in it for it in bounded.warnings)


def test_a_script_that_uses_torchao_is_cured_in_its_words(sweep, store, tmp_path):
    script = {"script": str(SCRIPTS / "coarse.py")}
    (command := tmp_path / "optimum-cli").write_text((SCRIPTS / "coarse.py").read_text())
    run = sweep([script, {"script": str(command)}], [], search_s=300)
    fixed = fix(store, run)
    cured, flagged = fixed.cells
    assert [it.verdict for it in (*run.cells, cured, flagged)] == ["gap", "gap", "pass", "pass"]
    assert "give the exporter: --qlinear 8da8w\n" in flagged.cure.script_lines
    assert (flagged.cure.script_files, "ao.quantize_(" in cured.cure.script_lines) == ({}, True)
    write_cures(RESULTS, RunFolder.find(open_store(store), fixed.id), tmp_path)
    for cell in (cured, flagged):
        (lines := tmp_path / "lines.py").write_text(cell.cure.script_lines)
        beside = {"script": str(command), "args": [str(lines)], "import_path": str(tmp_path)}
        (pasted,) = sweep([beside], []).cells
        assert pasted.verdict == "pass"
        assert pasted.outputs[0].sqnr_db == pytest.approx(cell.outputs[0].sqnr_db, abs=0.01)


def test_a_kernel_that_only_the_users_runtime_has_is_nobodys_fault(sweep, tmp_path):
    (script := tmp_path / "own.py").write_text(
        "import torch\nfrom executorch import exir\n"
        "library = torch.library.Library('board', 'DEF')\n"
        "library.define('twice(Tensor x) -> Tensor')\n"
        "library.define('twice.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)')\n"
        "library.impl('twice', lambda x: 2 * x, 'CompositeExplicitAutograd')\n"
        "class Model(torch.nn.Module):\n    forward = lambda self, x: torch.ops.board.twice(x)\n"
        "exir.to_edge(torch.export.export(Model(), (torch.randn(4),))).to_executorch()\n"
    )
    (cell,) = sweep([{"script": str(script)}], []).cells
    assert (cell.verdict, "no kernel for board::twice" in cell.not_run_reason) == ("not_run", True)


def test_state_in_a_plain_object_is_lost_and_a_functional_layer_is_cured(sweep, store, tmp_path):
    (script := tmp_path / "odd.py").write_text(
        "import torch\nfrom executorch.exir import to_edge\n"
        "from torchao import quantization as ao\n"
        "class Counter:\n    calls = 0\n"
        "class Model(torch.nn.Linear):\n    counter = None\n"
        "    def forward(self, x):\n"
        "        if self.counter:\n            self.counter.calls += 1\n"
        "            return x * self.counter.calls\n"
        "        return torch.nn.functional.linear(x, self.weight)\n"
        "torch.manual_seed(0)\n"
        "counting, x = Model(32, 32), (torch.randn(4, 32),)\ncounting.counter = Counter()\n"
        "to_edge(torch.export.export(counting, x)).to_executorch()\n"
        "from executorch.backends.xnnpack.partition.xnnpack_partitioner import *\n"
        "from executorch.exir import to_edge_transform_and_lower as lower\n"
        "model = torch.nn.Sequential(Model(32, 32), torch.nn.Linear(32, 8))\n"
        "model[1].weight.data[:, 0], model[0].weight.data[0] = 3, 0\n"
        "ao.quantize_(model[1], ao.Int8DynamicActivationIntxWeightConfig(torch.int4))\n"
        "lower(torch.export.export(model, x), partitioner=[XnnpackPartitioner()]).to_executorch()\n"
    )
    run = sweep([{"script": str(script)}], [], search_s=300)
    assert [it.culprits[0].cause for it in run.cells] == ["export", "quantization"]
    lost, cured = fix(store, run).cells
    assert "the model's own code has to change" in lost.cure.notes[0]
    assert (cured.verdict, "quantize_layers(" in cured.cure.script_lines) == ("pass", True)
