"""Lets SGLang import torchvision and its CUDA kernels where neither is installed. Calling into them fails.

install.sh makes each of them a package that holds this file.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class Absent(type):
    """Any name in such a package. It is a class, since SGLang uses some as bases and in annotations."""

    def __getattr__(cls, name):
        return absent(cls.__name__, name)

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"{cls.__name__} is not installed in this CPU variant of SGLang")


def absent(parent, name):
    if name.startswith("__"):
        raise AttributeError(name)
    if name == "_do_native_uint8_resize_on_cpu":  # SGLang asks this as it is imported.
        return lambda mode: False
    return Absent(f"{parent}.{name}", (), {})


def __getattr__(name):
    return absent(__name__, name)


class Submodules:
    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.startswith(f"{__name__}.") else None

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = lambda name: absent(module.__name__, name)


sys.meta_path.append(Submodules())
