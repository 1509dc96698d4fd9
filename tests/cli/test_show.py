import json

import pytest

from tests.helpers import opgap_command

RESIZE = "fractional_resize/xnnpack-fp32"


@pytest.fixture
def show(cases, store):
    return lambda *arguments: opgap_command("show", cases.id, *arguments, OPGAP_STORE=store)


def test_a_run_shows_its_matrix_and_culprits(show):
    lines = show().stdout.splitlines()
    assert lines[1].split() == ["model", "portable-fp32", "xnnpack-fp32"]
    assert "gap 16.0 dB" in next(line for line in lines if line.startswith("fractional_resize "))
    assert "  1. upsample_bilinear2d in module 3 (handle 4), cause: backend" in lines


def test_a_cell_shows_its_operators_worst_first(show):
    assert show(RESIZE, "--sort", "local").stdout.splitlines()[2].split()[:3] == [
        "*",
        "4",
        "upsample_bilinear2d",
    ]
    rows = json.loads(show(RESIZE, "--json").stdout)["operators"]
    assert [row["beyond_rounding"] for row in rows] == [False, False, False, True, False]


def test_a_tensor_shows_both_sides(show):
    output = show(RESIZE, "--handle", 4).stdout
    assert "device: float32 [1, 8, 15, 15]" in output
    assert "reference: float32 [1, 8, 15, 15]" in output


def test_a_model_shows_one_operator_on_every_target(show):
    lines = show("fractional_resize", "--handle", 4).stdout.splitlines()
    assert lines[0] == "Handle 4: aten.upsample_bilinear2d.vec in 3"
    rows = {line.split()[0]: line.split()[1:] for line in lines[5:7]}
    assert (rows["portable-fp32"][:3], rows["xnnpack-fp32"][-1]) == (
        ["pass", "host", "cpu"],
        "backend",
    )
    # XNNPACK fuses the batch norm, so there it has its group's figures.
    alone, fused = json.loads(show("healthy", "--handle", 4, "--json").stdout)["targets"]
    assert [it["measured"]["handles"] for it in (alone, fused)] == [[4], [3, 4, 5]]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["fractional_resize/xnnpack"], f"Did you mean '{RESIZE}'?"),
        ([RESIZE, "--handle", 99], "handles are 1 to 5"),
        ([RESIZE, "--handle", 1, "--sample", 4], "samples are 0 to 0"),
        (["fractional_resize", "--handle", 99], "handles 1 to 5"),
        (["--handle", 1], "needs a cell"),
    ],
)
def test_what_is_not_there_is_explained(show, arguments, reason):
    result = show(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert reason in result.stderr


def test_an_empty_store_says_how_to_fill_it(tmp_path):
    result = opgap_command("show", cwd=tmp_path)
    assert result.returncode == 2
    assert "opgap run" in result.stderr


def test_an_overlay_for_model_explorer_has_the_graph_and_each_operators_gap(cases, store, tmp_path):
    name = "fractional_resize/xnnpack-fp32"
    done = opgap_command("show", cases.id, name, "--overlay", tmp_path / "a b", "--store", store)
    assert f"model-explorer '{tmp_path}/a b/graph.json'" in done.stdout
    (graph,) = json.loads((tmp_path / "a b/graph.json").read_text())["graphs"]
    reads = [[it["sourceNodeId"] for it in node["incomingEdges"]] for node in graph["nodes"]]
    assert reads == [[], ["1"], ["2"], ["3"], ["4"]]
    results = json.loads((tmp_path / "a b/local_db.json").read_text())[graph["id"]]["results"]
    rows = cases.gaps(name).to_pylist()
    assert results == {
        str(it["debug_handle"]): {"value": round(it["local_sqnr_db"], 1)} for it in rows
    }
