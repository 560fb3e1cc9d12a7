"""The worker's entry script, for any interpreter: `python boot.py SOCKET_FD`.

It loads this one package by path. Putting our site-packages on `sys.path` would let our numpy or
tokenizers replace the engine's.
"""

import importlib.util
import os
import sys


def _load_package() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    init = os.path.join(os.path.dirname(here), "__init__.py")
    spec = importlib.util.spec_from_file_location("profile_generation", init)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


# Children that an engine spawns import this file again, under another name.
_load_package()

if __name__ == "__main__":
    from profile_generation.worker.main import serve

    serve(int(sys.argv[1]))
