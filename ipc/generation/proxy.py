"""Starts `fleet.proxy` for a supervisor of release 5c0fc0f, which runs the proxy by this module's name."""

import runpy

if __name__ == "__main__":
    runpy.run_module("fleet.proxy", run_name="__main__")
