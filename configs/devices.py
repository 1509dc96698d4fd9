"""A device that runs programs through a runner command: here, over ssh or over adb."""

import re
import shlex
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    SecretStr,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)
from typing_extensions import Self

from opgap.configs.errors import SettingError
from opgap.configs.schema import ExistingPath, Name, Settings, find_path, folder_of, problem
from opgap.configs.secrets import STARS, may_be_secret, without_secrets

ONLY_PHONE = "any"
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def _as_words(value: Any) -> Any:
    try:
        return shlex.split(value) if isinstance(value, str) else value
    except ValueError:
        raise problem("a quote is not closed. Write the command as a list of words.") from None


class RunnerDevice(Settings):
    shorthand_key = "runner"

    runner: Annotated[tuple[str, ...], BeforeValidator(_as_words), Field(min_length=1)]
    ssh: Name | None = None
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    ssh_config: ExistingPath | None = None
    adb: Name | None = None
    folder: Name | None = None
    env: dict[str, SecretStr] = Field(default={})
    """Its values may be tokens, so a stored sweep has stars for all but paths and short words."""
    timeout_s: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 300.0

    @classmethod
    def complete(cls, data: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        folder = folder_of(info)
        if "runner" not in data:
            raise problem("a device needs a 'runner', such as executor_runner's path, or a 'cpu'.")
        if str(data.get("adb")).lower() in ("true", "yes", ONLY_PHONE):
            return {**data, "adb": ONLY_PHONE}
        if folder is None or data.keys() & {"ssh", "adb"}:
            return data
        written = data["runner"]
        is_path = isinstance(written, str) and "/" in written and (folder / written).is_file()
        words = [written] if is_path else _as_words(written)
        if isinstance(words, list) and words and "/" in str(words[0]):
            words = [str(find_path(words[0], folder)), *words[1:]]
        return {**data, "runner": words}

    @field_validator("ssh", "adb")
    @classmethod
    def _is_no_option(cls, address: str | None) -> str | None:
        if address and (address.startswith("-") or " " in address):
            raise problem("give only the address. Options for ssh go in 'port' or 'ssh_config'.")
        return address

    @field_validator("env")
    @classmethod
    def _has_plain_names(
        cls, variables: dict[str, SecretStr], info: ValidationInfo
    ) -> dict[str, SecretStr]:
        for name, value in variables.items():
            if folder_of(info) and value.get_secret_value() == STARS:
                raise problem("these stars hide a secret of a stored sweep. Write its value.", name)
            if not _VARIABLE.fullmatch(name):
                raise problem(f"'{name}' is no name for an environment variable.", name)
        return variables

    @model_validator(mode="after")
    def _has_one_route(self) -> Self:
        if self.ssh and self.adb:
            raise problem("a device is reached by 'ssh' or by 'adb'. Keep one.", "adb")
        for option in ("port", "ssh_config"):
            if getattr(self, option) and not self.ssh:
                raise problem(f"'{option}' only applies with 'ssh'.", option)
        return self

    @field_serializer("env", when_used="json")
    def _without_its_secrets(self, env: dict[str, SecretStr]) -> dict[str, str]:
        values = {name: it.get_secret_value() for name, it in env.items()}
        return {name: STARS if may_be_secret(it) else it for name, it in values.items()}

    def variables(self) -> dict[str, str]:
        values = {name: it.get_secret_value() for name, it in self.env.items()}
        if lost := [name for name, value in values.items() if value == STARS]:
            raise SettingError(
                f"The store does not keep the value of {lost[0]} in the device's 'env', and the"
                " sweep file no longer gives it. Fix that file, or run the sweep again."
            )
        return values

    def without_secrets(self, text: str) -> str:
        return without_secrets(text, filter(may_be_secret, self.variables().values()))

    @property
    def is_remote(self) -> bool:
        return bool(self.ssh or self.adb)

    @property
    def address(self) -> str:
        """The same for every target on one device, whoever logs in."""
        if self.ssh:
            return f"ssh {self.ssh.rpartition('@')[2]}{f':{self.port}' if self.port else ''}"
        return f"adb {self.adb}" if self.adb else "this machine"
