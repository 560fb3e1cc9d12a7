"""Interpreters that hold one published lmdeploy release each, and run it on the CPU.

Each is an empty virtual environment whose path lists the release, the libraries of its era, this
environment's torch and the shim in `lmdeploy_cpu/`. `python -m tests.support.lmdeploy_envs 0.18.0`
builds one and prints its interpreter.
"""

import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.environments import interpreter, package_folder

RELEASES = ("0.3.0", "0.4.2", "0.6.5", "0.7.3", "0.10.1", "0.10.2", "0.12.3", "0.18.0")
NEWEST = RELEASES[-1]
#: Those on which `make test` runs both engines.
USUAL_RELEASES = ("0.4.2", "0.10.1", NEWEST)
#: Engine options. The PyTorch engine's default warm-up pass and pool take the CPU many seconds.
SMALL = {"max_prefill_token_num": 256, "num_gpu_blocks": 64}
SMALL_FLAGS = [f"--engine-option={name}={value}" for name, value in SMALL.items()]
#: The least duration of an engine step under the shim.
STEP_MS = 20

_SHIM = Path(__file__).with_name("lmdeploy_cpu")
_LIBRARIES = ("mmengine-lite", "fire", "pillow", "pybase64", "pyzmq", "shortuuid", "aiohttp")
# These go in without their dependencies, which would bring a CUDA stack.
_GRAMMAR = ("--no-deps", "xgrammar==0.2.9", "apache-tvm-ffi==0.1.16")
_OLD_ADAPTERS = ("--no-deps", "peft==0.9.0", "accelerate==0.30.1")
_OLD_TRANSFORMERS = ("transformers==4.41.2", "sentencepiece")
# The shim replaces lmdeploy's compiled module, so one wheel serves every interpreter.
_ANY_WHEEL = ("--no-deps", "--only-binary=:all:", "--python-version=3.11")


def each_release(usual=(NEWEST,), among=RELEASES):
    """For `pytest.mark.parametrize`. `make test` runs the `usual` ones, and `make test-releases` the rest."""
    return [pytest.param(each, marks=() if each in usual else pytest.mark.all_releases) for each in among]


def since(version, first):
    return [*map(int, version.split("."))] >= [*map(int, first.split("."))]


def release_folder(version):
    return package_folder("lmdeploy-" + version, *_ANY_WHEEL, f"lmdeploy=={version}")


def release(version):
    """The interpreter to give to `--python`, and environment variables to run it with."""
    folders = [
        release_folder(version),
        package_folder("grammar", *_GRAMMAR),
    ]
    if not since(version, "0.12.0"):
        folders += [
            package_folder("transformers", *_OLD_TRANSFORMERS),
            package_folder("adapters", *_OLD_ADAPTERS),
        ]
    folders += [sysconfig.get_path("purelib"), package_folder("libraries", *_LIBRARIES), _SHIM]
    python = interpreter(version, [*map(str, folders), "import shim_on_import"])
    # The environment check is a second process that imports everything again.
    return python, {"CPU_SHIM_STEP_MS": str(STEP_MS), "LMDEPLOY_ENABLE_CHECK_ENV": "0", "HF_HUB_OFFLINE": "1"}


if __name__ == "__main__":
    for each in sys.argv[1:]:
        print(release(each)[0])
