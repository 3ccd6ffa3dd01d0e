"""The lock that marks the cache folder as in use."""

import os
import subprocess
import sys


def test_it_is_closed_when_python_ends(tmp_path):
    command = [sys.executable, "-W", "always::ResourceWarning", "-c", "from toolkit import paths; paths.cache_dir()"]
    ended = subprocess.run(command, env={**os.environ, "TOOLKIT_CACHE_DIR": str(tmp_path)}, capture_output=True)
    assert (tmp_path / "in-use.lock").exists() and (ended.returncode, ended.stderr) == (0, b"")
