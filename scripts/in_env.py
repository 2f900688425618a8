"""Run Python with these arguments in `.venv`, after installing the project there."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
INSTALLED, WANTED = ENVIRONMENT / "installed.toml", (ROOT / "pyproject.toml").read_bytes()

if not INSTALLED.exists() or INSTALLED.read_bytes() != WANTED:
    print(f"Installing jaxmal into {ENVIRONMENT}", flush=True)
    venv.create(ENVIRONMENT, with_pip=True)
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "--editable", f"{ROOT}[test,lint,docs]"], check=True)
    INSTALLED.write_bytes(WANTED)
sys.exit(subprocess.run([PYTHON, *sys.argv[1:]]).returncode)
