"""The other half of the empty back end."""

from triton.backends import driver


class Driver(driver.DriverBase):
    map_python_to_cpp_type = get_current_target = get_active_torch_device = get_benchmarker = None

    @classmethod
    def is_active(cls):
        return False
