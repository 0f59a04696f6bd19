"""Builds a wheel as pip does, but keeps its objects in a folder: build_wheel.py FOLDER [OPTION...]

An option is for setup.py's `build`, such as compiler=mingw32.
"""

import os
import shutil
import sys
from pathlib import Path

from setuptools import build_meta

folder, *options = sys.argv[1:]
for made_afresh in "lib", "dist":
    shutil.rmtree(Path(folder, made_afresh), ignore_errors=True)
lines = ["[egg_info]", f"egg_base={folder}", "[build]", f"build_base={folder}"]
settings = Path(folder, "setup.cfg")
settings.parent.mkdir(parents=True, exist_ok=True)
settings.write_text("\n".join([*lines, f"build_lib={folder}/lib", *options]))
os.environ["DIST_EXTRA_CONFIG"] = str(settings)
build_meta.build_wheel(f"{folder}/dist", {"quiet": "true"})
