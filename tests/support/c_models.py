"""Calling what `export_c` wrote, through the system's C compiler."""

import ctypes
import subprocess

import torch

from support.stand_in_gpu import word

STRICT = "-Wall", "-Wextra", "-Werror"


def cc(*arguments, cwd):
    done = subprocess.run(["cc", *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def shared_library(folder, *sources, gpu=None):
    """With `gpu`, the driver's functions are those of that stand-in."""
    names = [name for name in dir(gpu) if name.startswith("cu")]
    parameters, arguments = (", ".join(f"{type}a{n}" for n in range(12)) for type in ("long ", ""))
    lines = [f"int (*to_{n})(); int {n}({parameters}) {{ return to_{n}({arguments}); }}" for n in names]
    (folder / "driver.c").write_text("\n".join(lines))
    libraries = ["driver.c"] if gpu else ["-fopenmp", "-lm"]
    cc("-shared", "-fPIC", "-Wl,--no-undefined", *sources, *libraries, "-o", "model.so", cwd=folder)
    library = ctypes.CDLL(str(folder / "model.so"))
    library.stand_in = gpu and gpu.library()
    for name in names:
        slot = ctypes.addressof(ctypes.c_void_p.in_dll(library, f"to_{name}"))
        word(slot).value = ctypes.cast(getattr(library.stand_in, name), ctypes.c_void_p).value
    return library


def words(*values):
    return (ctypes.c_int64 * (len(values) + 1))(*values)


class CModel:
    """Calls `model_run` and its kin as C would. Each field of the header's structs is a word."""

    def __init__(self, folder, gpu=None):
        cc("-fsyntax-only", *STRICT, "-pedantic", "-std=c99", "model.h", cwd=folder)
        self.library, self.code = shared_library(folder, "model.o", gpu=gpu), words(*[0] * 1000)
        contents = bytearray((folder / "model.weights").read_bytes() or b"\0")
        self.weights = torch.frombuffer(contents, dtype=torch.uint8).clone()
        self.context = ctypes.c_void_p() if gpu else 2
        assert self.library.model_open(self.code) == 0

    def plan(self, *sizes):
        status = self.library.model_plan_for(words(*sizes), plan := words(*[0] * 100))
        return status or list(plan)

    def run(self, sizes, *tensors, short_by=0):
        """The inputs, and then the outputs. It gives the status."""
        plan = self.plan(*sizes)
        workspace = torch.full([64 if isinstance(plan, int) else plan[0]], 0xFF, dtype=torch.uint8)
        addresses = (0 if x is None else x.data_ptr() for x in tensors)
        buffers = words(self.weights.data_ptr(), workspace.data_ptr(), len(workspace) - short_by, *addresses)
        return self.library.model_run(self.code, words(*sizes), buffers, self.context)
