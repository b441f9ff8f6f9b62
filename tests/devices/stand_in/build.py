"""Compile the stand-in against the torch that is installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("device.cpp")
COMPILER = shutil.which(os.environ.get("CXX", "c++")) if sys.platform == "linux" else None


def build(folder):
    """Return the library, which lies in `folder`."""
    home = Path(torch.__file__).parent
    library = folder / "device.so"
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"
    compiling = ["-std=c++20", "-shared", "-fPIC", abi, f"-I{home}/include"]
    linking = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run([COMPILER, *compiling, SOURCE, *linking, "-o", library], check=True)
    return library
