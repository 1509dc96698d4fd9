"""The option of targets whose programs run on a Vulkan driver."""

from pydantic import ValidationInfo, field_validator, model_validator
from typing_extensions import Self

from opgap.configs.backend_target import BackendTarget
from opgap.configs.schema import Name, find_path, folder_of, problem
from opgap.tasks.devices.drivers import find_manifests, is_path


class VulkanDriverTarget(BackendTarget):
    device_options = (*BackendTarget.device_options, "driver")

    driver: Name | None = None

    def driver_manifests(self) -> str | None:
        return self.driver and find_manifests(self.driver)

    @field_validator("driver")
    @classmethod
    def _find_manifest(cls, driver: str | None, info: ValidationInfo) -> str | None:
        folder = folder_of(info)
        return str(find_path(driver, folder)) if driver and folder and is_path(driver) else driver

    @model_validator(mode="after")
    def _not_with_a_runner(self) -> Self:
        for option in sorted({*self.device_options} - {*BackendTarget.device_options}):
            if self.device and getattr(self, option):
                message = f"a runner ignores '{option}'. Choose it with the device's 'env'."
                raise problem(message, option)
        return self
