from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from opgap.artifacts.pages import markdown
from opgap.artifacts.report.blocks import Listing
from opgap.flows.prefect.publishing import artifact_key

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@given(st.text("ab1 _*`~[]()<>|&;#!-+=.\\\n", min_size=1).filter(str.strip))
@example("<script>|*x*")
@example("1. __init__ &amp; [a](b)")
def test_any_text_stays_text_alone_and_in_a_table(name):
    for source in (markdown.text(name), markdown._block(Listing("", [f"<{name}"], []), 2)):
        tokens = PARSER.parse(source)
        (inline,) = [token for token in tokens if token.type == "inline"]
        assert tokens[0].type in ("paragraph_open", "table_open")
        assert [(child.type, child.content) for child in inline.children] == [
            ("text", " ".join(name.split()))
        ]


def test_ordinary_names_stay_readable():
    assert markdown.text("my_model.v2/xnnpack-fp32: -5.3 dB") == "my_model.v2/xnnpack-fp32: -5.3 dB"


def test_artifact_keys_are_valid_and_distinct():
    keys = [artifact_key("nightly", name) for name in ("a_b", "a.b", "模型", "")]
    assert len(set(keys)) == 4
    assert all(set(key) <= set("abcdefghijklmnopqrstuvwxyz0123456789-") for key in keys)


def test_the_matrix_names_nan_and_explains_its_marks(cases):
    cell = cases.cell("fractional_resize/xnnpack-fp32")
    output = cell.outputs[0].model_copy(update={"problem": "NaN or Inf differs in 1 element(s)"})
    cell = cell.model_copy(update={"sqnr_db": None, "outputs": (output,)})
    page = markdown.render_run(cases.report.model_copy(update={"cells": (cell,)}))
    assert ("| ✗ gap NaN/Inf |" in page, "✗ an unexpected gap or error" in page) == (True, True)
