"""The backend may use only what the doubles have, and the doubles have only what the real packages have."""

import enum
import inspect
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

import edge_cil_runtime.backends.tensorrt as backend
from tests.doubles import cuda, trt


def surface(double):
    """Each public name, with its parameters' names if it is called."""
    names = {}
    for name, member in vars(double).items():
        if name.startswith("_") or getattr(member, "__module__", None) != double.__name__:
            continue
        names[name] = list(inspect.signature(member).parameters) if inspect.isfunction(member) else None
        if isinstance(member, enum.EnumMeta):
            names.update({f"{name}.{one.name}": None for one in member})
        elif inspect.isclass(member):
            for part in vars(member):
                value = getattr(member, part)
                if not part.startswith("_") or part in ("__init__", "__int__"):
                    called = inspect.isfunction(value)
                    names[f"{name}.{part}"] = list(inspect.signature(value).parameters) if called else None
                if isinstance(value, enum.EnumMeta):
                    names.update({f"{name}.{part}.{one.name}": None for one in value})
    return names


def real_docstrings(python, folder, module, names):
    result = subprocess.run(
        [python, Path(__file__).with_name("list_signatures.py"), module],
        input=json.dumps(list(names)),
        env={**os.environ, "LD_LIBRARY_PATH": str(folder), "PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def pybind_accepts(docstring, parameters):
    """An overload starts with these parameters, by name, and has defaults for the rest."""
    for listed in re.findall(r"^(?:\d+\. )?\w+\((self.*)\) -> ", docstring, re.MULTILINE):
        real = re.split(r", (?=\w+: )", listed)
        given, rest = real[: len(parameters)], real[len(parameters) :]
        if [one.partition(":")[0] for one in given] == parameters and all(" = " in one for one in rest):
            return True
    return False


def boost_accepts(docstring, parameters):
    """An overload takes this many arguments. Optional ones are in brackets."""
    for listed in re.findall(r"^\w+\((.*)\) -> ", docstring, re.MULTILINE):
        if listed.partition("[")[0].count("(") <= len(parameters) <= listed.count("("):
            return True
    return False


def mismatches(names, docstrings, accepts):
    return [
        name
        for name, parameters in names.items()
        if docstrings[name] is None or (parameters is not None and not accepts(docstrings[name], parameters))
    ]


@pytest.mark.parametrize("version", ["10.3.0", "10.16.1.11", "11.5.0.63"])
def test_each_tensorrt_name_and_signature_is_real(tensorrt_parts, version):
    wrong = {"Builder.build_engine": None, "Refitter.refit_cuda_engine": ["self", "stream"]}  # so that it can fail
    names = surface(trt) | wrong
    docstrings = real_docstrings(
        os.environ["EDGE_CIL_TEST_PYTHON310"], tensorrt_parts / version, "tensorrt_bindings", names
    )
    assert len(names) > 60 and mismatches(names, docstrings, pybind_accepts) == list(wrong)


def test_each_pycuda_name_and_signature_is_real(tensorrt_parts):
    wrong = {"Stream.priority": None, "mem_get_info": ["device"]}
    names, folder = surface(cuda) | wrong, tensorrt_parts / "pycuda"
    docstrings = real_docstrings(folder / "bin" / "python", folder, "pycuda.driver", names)
    assert len(names) > 20 and mismatches(names, docstrings, boost_accepts) == list(wrong)


def test_even_the_lines_that_no_test_reaches_use_only_those_names():
    source = "".join(path.read_text() for path in Path(backend.__file__).parent.glob("*.py"))
    assert set(re.findall(r"\b_?trt\.([A-Za-z][\w.]*)", source)) <= set(surface(trt))
    assert set(re.findall(r"(?<![A-Za-z])cuda\.(?!h\b)([A-Za-z][\w.]*)", source)) <= set(surface(cuda))
