"""The `stepwell` command. Each subcommand imports its work when it runs, so `--help` needs no torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Annotated, NoReturn

import typer

from stepwell.dialects.core.errors import StepwellError
from stepwell.terminal import console

MODEL_PACKAGES = ("transformers", "diffusers")

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Device = StrEnum("Device", ["auto", "cpu", "cuda"])
Peer = StrEnum("Peer", ["eager", "inductor"])

DeviceOption = Annotated[Device, typer.Option(help="Where to run. auto is the GPU if there is one.")]


def _fail(message: str) -> NoReturn:
    console(stderr=True).print(f"error: {message}", soft_wrap=True)
    raise typer.Exit(1)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """What the user can put right gets one message and no traceback."""
    try:
        yield
    except StepwellError as error:
        _fail(str(error))
    except ModuleNotFoundError as error:
        if error.name not in MODEL_PACKAGES:
            raise
        _fail(
            f"this command needs {error.name}. Install Stepwell with its `models` extra: pip install '.[models]'"
        )


def _resolve(device: Device) -> str:
    import torch

    from stepwell.backends.cuda.toolchain import require_numba_cuda

    if device is Device.cpu or (device is Device.auto and not torch.cuda.is_available()):
        return "cpu"
    if not torch.cuda.is_available():
        raise StepwellError("torch finds no CUDA device; pass --device cpu")
    require_numba_cuda()
    return "cuda"


@app.callback()
def main() -> None:
    """Stepwell, a compiler for PyTorch."""


@app.command()
def bench(
    workloads: Annotated[
        list[str] | None,
        typer.Argument(
            help="Any of wav2vec2, wav2vec2_bert, t5, t5_fp32, gpt2_prefill, gpt2_decode, unet and wav2vec2_train.",
            show_default="gpt2_prefill gpt2_decode",
        ),
    ] = None,
    without: Annotated[
        list[Peer] | None, typer.Option(help="Do not time this peer. May be repeated.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, max=80, help="Timed rounds of eight steps.")] = 7,
    device: DeviceOption = Device.auto,
) -> None:
    """Time real models in eager, with Inductor and with Stepwell, and check Stepwell's results."""
    with _plain_errors():
        from stepwell.benchmark.command import run

        passed = run(workloads or ["gpt2_prefill", "gpt2_decode"], _resolve(device), without or (), rounds)
    raise typer.Exit(0 if passed else 1)
