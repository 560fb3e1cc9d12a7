"""Imported at start-up by the test environments: applies the shim when something imports lmdeploy."""

import sys


class _OnFirstImport:
    def find_spec(self, name, path, target=None):
        if name == "lmdeploy":
            import cpu_shim

            cpu_shim.install()
        return None


sys.meta_path.insert(0, _OnFirstImport())
