"""Strict stand-ins for TensorRT and pycuda. They prove that we keep the libraries' rules, and nothing about a GPU.

A broken rule is an AssertionError. Their public names and signatures are held to the real packages' by
tests/runtime/backends/test_tensorrt_contract.py; all that is only for tests starts with an underscore.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from edge_cil_runtime.backends.tensorrt import device
from tests.doubles import cuda, trt


def install(patch):
    """`patch` is a pytest.MonkeyPatch."""
    pycuda = module_from_spec(ModuleSpec("pycuda", None, is_package=True))
    for name, module in {"tensorrt": trt, "pycuda": pycuda, "pycuda.driver": cuda}.items():
        patch.setitem(sys.modules, name, module)
    patch.setattr(device, "driver", cuda._Driver)
    device.open_device.cache_clear()
    cuda._reset()
    trt._reset()


def uninstall():
    device.open_device.cache_clear()
    assert not cuda._stack(), "a context was left pushed"
