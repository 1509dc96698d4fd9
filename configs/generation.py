"""What a sweep file says about a model that generates text."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from opgap.configs.schema import Count, ExistingPath, Settings, as_list, one_of

Prefill = Literal["whole", "by_token"]


class Generate(Settings):
    shorthand_key = "prompts"

    prompts: Annotated[tuple[ExistingPath, ...], BeforeValidator(as_list), Field(min_length=1)]
    """Text with a prompt on each line, or recordings."""
    tokens: Annotated[Count, Field(le=4096)] = 32
    chat_template: bool = True
    cache_length: Count | None = None
    """By default, just enough for the longest prompt and its tokens."""
    prefill: Annotated[Prefill, one_of("whole", "by_token")] | None = None
    """By default whole, unless one of the model's targets has only fixed shapes."""
    min_top1_agreement: Annotated[float, Field(ge=0, le=1)] | None = None
    max_kl: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
