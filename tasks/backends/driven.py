"""The option of targets whose programs run on a Vulkan driver."""

from typing import Self

from pydantic import ValidationInfo, field_validator, model_validator

from opgap.configs.schema import Name, find_path, folder_of, problem
from opgap.configs.targets import BackendTarget
from opgap.tasks.devices.drivers import is_path


class DrivenTarget(BackendTarget):
    device_options = (*BackendTarget.device_options, "driver")

    driver: Name | None = None

    @field_validator("driver")
    @classmethod
    def _find_manifest(cls, driver: str | None, info: ValidationInfo) -> str | None:
        folder = folder_of(info)
        return str(find_path(driver, folder)) if driver and folder and is_path(driver) else driver

    @model_validator(mode="after")
    def _runners_bring_their_own(self) -> Self:
        for option in sorted({*self.device_options} - {*BackendTarget.device_options}):
            if self.device and getattr(self, option):
                message = f"a runner has its own {option}. Give it variables in the device's 'env'."
                raise problem(message, option)
        return self
