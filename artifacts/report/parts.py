"""What all parts of the report have in common."""

from typing import Literal

from pydantic import ConfigDict

from opgap.artifacts.formats import Record

Verdict = Literal["pass", "gap", "error", "not_run"]


class ReportPart(Record):
    # The report is strict JSON, which has no NaN or Infinity.
    model_config = ConfigDict(
        ser_json_inf_nan="null", serialize_by_alias=True, populate_by_name=True
    )
