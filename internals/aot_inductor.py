"""AOTInductor, which the benchmark times as a peer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch


class Packaged:
    def __init__(self, program: torch.export.ExportedProgram, folder: Path) -> None:
        path = torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))
        self.run: Any = torch._inductor.aoti_load_package(path)

    def load_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        used = set(self.run.get_constant_fqns())
        self.run.load_constants(
            {name: x for name, x in weights.items() if name in used}, check_full_update=False
        )
