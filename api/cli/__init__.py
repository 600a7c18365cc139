"""The `stepwell` command. Each subcommand imports its work when it runs, so `--help` needs no torch."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from stepwell import StepwellError, __version__
from stepwell.cli.terminal import console
from stepwell.dialects.core.errors import explained
from stepwell.dialects.targets.gpu import GPUS

MODEL_PACKAGES = ("transformers", "diffusers", "huggingface_hub", "matplotlib")

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Device = StrEnum("Device", ["auto", "cpu", "cuda"])
Peer = StrEnum("Peer", ["eager", "inductor"])
Mode = StrEnum("Mode", ["default", "max-autotune", "sm_80", "export"])
InductorMode = StrEnum(
    "InductorMode",
    ["usual", "default", "reduce-overhead", "max-autotune", "coordinate-descent", "early-launch", "aot"],
)
Level = StrEnum("Level", ["loop", "gpu", "cpu", "llvm", "ptx"])
Target = StrEnum("Target", ["cpu", *GPUS])  # type: ignore[misc]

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
        _fail(f'this needs {error.name}. Install Stepwell with its extra: pip install "stepwell[models]"')


def _resolve(device: Device) -> str:
    import torch

    from stepwell.backends.cuda.toolchain import require_numba_cuda

    if device is Device.cpu or (device is Device.auto and not torch.cuda.is_available()):
        return "cpu"
    if not torch.cuda.is_available():
        raise StepwellError("torch finds no CUDA device; pass --device cpu")
    require_numba_cuda()
    return "cuda"


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"stepwell {__version__}")
        raise typer.Exit


def _require_text(prompt: str) -> str:
    if not prompt:
        raise typer.BadParameter("it is empty, and GPT-2 needs something to continue")
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise typer.BadParameter("it is not valid UTF-8")
    return prompt


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Stepwell, a compiler for PyTorch."""
    # The keyword that replaces this one is missing from the older transformers that we support.
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")


@app.command("demo")
def demo_command(
    prompt: Annotated[
        str, typer.Option(callback=_require_text, help="The text to continue.")
    ] = "The best thing about writing a compiler is",
    tokens: Annotated[int, typer.Option(min=2, help="How many tokens to generate.")] = 32,
    device: DeviceOption = Device.auto,
) -> None:
    """Compile GPT-2, generate text, and compare with eager."""
    with _plain_errors():
        from stepwell.cli.demo import run

        passed = run(prompt, tokens, _resolve(device))
    raise typer.Exit(0 if passed else 1)


def _names(lists: list[str] | None) -> list[str]:
    return [name for names in lists or () for name in names.replace(",", " ").split()]


def _sizes(settings: list[str] | None) -> dict[str, int]:
    pairs = [setting.partition("=") for setting in _names(settings)]
    if not all(name and number.isdecimal() and len(number) < 19 for name, _, number in pairs):
        raise typer.BadParameter("write a name and a whole number, such as m=128", param_hint="--size")
    return {name: int(number) for name, _, number in pairs}


@contextmanager
def _plain_failures(file: str, traceback: bool) -> Iterator[None]:
    """A pass can trip over IR that was written by hand, so here any error gets a message."""
    try:
        yield
    except Exception as error:
        if traceback:
            raise
        message = explained(error)
        hint = "" if isinstance(error, StepwellError) else "\n--traceback shows where it was raised."
        _fail(f"{'' if message.startswith(f'{file}:') else f'{file}: '}{message}{hint}")


@app.command("opt")
def opt_command(
    file: Annotated[
        Path | None,
        typer.Argument(help="IR of any level, as a .sw file.", show_default="standard input, also as -"),
    ] = None,
    passes: Annotated[
        list[str] | None, typer.Option("--passes", "-p", help="Run these passes: cse,dead-code.")
    ] = None,
    to: Annotated[Level | None, typer.Option(help="Then lower it to this level.")] = None,
    target: Annotated[
        Target | None,
        typer.Option(help="The machine to lower for.", show_default="the schedules' own, or sm_90"),
    ] = None,
    skip: Annotated[list[str] | None, typer.Option(help="Leave these passes out of the lowering.")] = None,
    print_after_all: Annotated[
        bool, typer.Option("--print-after-all", help="Print the IR after each step, to stderr.")
    ] = False,
    sources: Annotated[bool, typer.Option("--sources", help="Say on each line where it came from.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Obey the file's PASS and CHECK lines.")] = False,
    run: Annotated[
        bool, typer.Option("--run", help="Run it, and compare with its reference semantics.")
    ] = False,
    time: Annotated[bool, typer.Option("--time", help="Compile it, and time each kernel.")] = False,
    size: Annotated[list[str] | None, typer.Option(help="A size for --run and --time: m=128.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write the page of its lowering here.")] = None,
    load: Annotated[
        list[Path] | None,
        typer.Option(exists=True, dir_okay=False, help="Run this Python file first, for its extensions."),
    ] = None,
    list_passes: Annotated[bool, typer.Option("--list-passes", help="List the passes in order.")] = False,
    traceback: Annotated[
        bool, typer.Option("--traceback", help="Show Python's traceback of an error.")
    ] = False,
) -> None:
    """Parse and verify IR, run passes on it or lower it, and print, check, run or time the result."""
    lowers = to or html or run or time
    for flag, is_idle, needed in (
        ("--target", target and not (lowers or passes or check or list_passes), "--to"),
        ("--skip", skip and not lowers, "--to"),
        ("--print-after-all", print_after_all and not (lowers or passes or check), "--to or --passes"),
        ("--size", size and not (run or time), "--run or --time"),
    ):
        if is_idle:
            raise typer.BadParameter(f"it has no effect without {needed}", param_hint=flag)
    if [check, run, time].count(True) > 1 or (time and to):
        raise typer.BadParameter("choose one of --check, --run and --time; the last takes no --to")
    if file is None and not list_passes and sys.stdin.isatty():
        raise typer.BadParameter("name a file, or pipe IR to standard input", param_hint="FILE")
    from stepwell.cli.opt import command
    from stepwell.text import reading
    from stepwell.text.passes import describe_passes

    sizes, machine, agrees = _sizes(size), target and target.value, True
    command.load_extensions(load or ())
    if list_passes:
        return typer.echo("\n".join(describe_passes(machine)))
    is_piped = file is None or str(file) == "-"
    name = "<stdin>" if is_piped else str(file)
    with _plain_failures(name, traceback):
        text = reading.read_stream(sys.stdin.buffer, name) if is_piped else reading.read_file(name)
        request = command.Request(
            text,
            name,
            _names(passes),
            to and to.value,
            machine,
            _names(skip),
            print_after_all,
            sources,
            check,
            html,
            sizes,
        )
        if run:
            agrees, output = command.run(request)
        else:
            output = (command.time if time else command.transform)(request)
    typer.echo(f"{name}: ok\n" if check else output, nl=False)
    raise typer.Exit(0 if agrees else 1)


@app.command("export")
def export_command(
    program: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="A .pt2 file from torch.export.save.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The file to write.", show_default="the program's, as .stepwell"),
    ] = None,
    target: Annotated[
        Target | None, typer.Option(help="The machine to compile for.", show_default="that of the weights")
    ] = None,
) -> None:
    """Compile a program from torch.export for stepwell.load. Options come from STEPWELL_OPTIONS."""
    with _plain_errors():
        from stepwell.cli.export import run

        run(program, output or program.with_suffix(".stepwell"), target.value if target else "auto")


@app.command("export-c")
def export_c_command(
    model: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A .stepwell file.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The files' name, without a suffix.", show_default="the model's"),
    ] = None,
    target: Annotated[
        Target | None, typer.Option(help="The machine to compile for.", show_default="the model's")
    ] = None,
) -> None:
    """Write an object file, a header and the weights, for a program in C."""
    with _plain_errors():
        from stepwell.backends.c.writing import write_c

        for path in write_c(model, output, target.value if target else None):
            typer.echo(f"wrote {path}")


@app.command("run", context_settings={"allow_interspersed_args": False})
def run_script(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A Python script.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="Its arguments, passed on as they are.")
    ] = None,
) -> None:
    """Run a training script that is not edited, so that it takes --torch_compile_backend stepwell."""
    from stepwell.cli import run

    run.run_script(script, arguments or ())


@app.command(
    epilog="The workloads are wav2vec2, wav2vec2_bert, t5, t5_fp32, gpt2_prefill, gpt2_decode, unet, "
    "wav2vec2_train, wav2vec2_lengths, gpt2_generate, xls_r, wav2vec2_bert_fp32, matmul, attention, "
    "layer_norm, llama_decode, llama_decode_batch, llama_prefill, llama_int8_decode, "
    "llama_fp8_prefill, moe_prefill, moe_decode, bert_padded, flux, resnet50, llama_train, "
    "gpt2_train and resnet50_train."
)
def bench(
    workloads: Annotated[
        list[str] | None,
        typer.Argument(
            help="Workloads from the list below, or your own as FILE.py:FUNCTION. Sizes follow, as in "
            "t5:batch=4,length=300,dynamic. Or blocks, with --blocks. Or .json files of results.",
            show_default="gpt2_prefill gpt2_decode",
        ),
    ] = None,
    blocks: Annotated[
        bool, typer.Option("--blocks", help="The names are those of blocks. Without any, run all named ones.")
    ] = False,
    sweep: Annotated[
        int | None, typer.Option(min=1, max=10_000, help="Draw this many blocks, and list the worst first.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="The sweep's seed.", show_default="0")] = None,
    kind: Annotated[
        list[str] | None, typer.Option(help="Draw only these kinds of block: layer_norm,softmax.")
    ] = None,
    memory_bound: Annotated[
        bool, typer.Option("--memory-bound", help="Draw only the kinds whose floor is set by their bytes.")
    ] = False,
    kernels: Annotated[
        bool, typer.Option("--kernels", help="Also list each block's kernels, each timed alone.")
    ] = False,
    without: Annotated[
        list[Peer] | None, typer.Option(help="Do not time this peer. May be repeated.")
    ] = None,
    inductor: Annotated[
        list[InductorMode] | None,
        typer.Option(help="Time this mode of Inductor. May be repeated.", show_default="usual"),
    ] = None,
    mode: Annotated[
        list[Mode] | None,
        typer.Option(help="Time this mode of ours. May be repeated.", show_default="default"),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, max=80, help="Timed rounds of eight steps.")] = 7,
    jobs: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="Compile in this many processes at once, and time them in turn.",
            show_default="0, or for blocks one for each core",
        ),
    ] = None,
    warm: Annotated[
        bool, typer.Option("--warm", help="Also time each first call with warm caches, in a new process.")
    ] = False,
    timeout: Annotated[
        int, typer.Option(min=0, help="Give a compiler up after this many seconds in its first call.")
    ] = 0,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Write the results here.")] = None,
    compare: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Flag regressions from these earlier results.")
    ] = None,
    threshold: Annotated[
        float, typer.Option(min=0, help="The percentage of time or memory that is a regression.")
    ] = 10,
    chart: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Draw a .svg, .png or .pdf here.")
    ] = None,
    device: DeviceOption = Device.auto,
) -> None:
    """Time models or their building blocks beside eager and Inductor, and check Stepwell's results."""
    for flag, is_idle, needed in (
        ("--seed", seed is not None and not sweep, "--sweep"),
        ("--kind", kind and not sweep, "--sweep"),
        ("--memory-bound", memory_bound and not sweep, "--sweep"),
        ("--kernels", kernels and not (blocks or sweep), "--blocks or --sweep"),
        ("--mode export", "export" in (mode or ()) and (blocks or sweep), "workloads"),
        ("--inductor aot", "aot" in (inductor or ()) and (blocks or sweep), "workloads"),
        ("--warm", warm and (blocks or sweep), "workloads"),
    ):
        if is_idle:
            raise typer.BadParameter(f"it has no effect without {needed}", param_hint=flag)
    with _plain_errors():
        from stepwell.cli.benchmark.command import run
        from stepwell.cli.benchmark.plan import Plan, Sweep

        plan = Plan(
            without or (),
            [each.value for each in inductor or [InductorMode.usual]],
            [each.value for each in mode or [Mode.default]],
            rounds,
            jobs,
            warm,
            timeout,
            blocks,
            Sweep(sweep, seed or 0, _names(kind), memory_bound) if sweep else None,
            kernels,
        )
        passed = run(workloads or (), lambda: _resolve(device), plan, json, compare, threshold, chart)
    raise typer.Exit(0 if passed else 1)


@app.command("fit")
def fit_command(
    timings: Annotated[Path, typer.Argument(dir_okay=False, help="A .jsonl.xz file of timings.")],
    sweep: Annotated[
        int | None,
        typer.Option(
            min=1, max=10_000, help="First time the kernels of this many blocks, and add them to it."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="The sweep's seed.")] = 0,
) -> None:
    """Fit the cost model of memory-bound GPU kernels to timings, and print its constants."""
    with _plain_errors():
        from stepwell.cli import fit

        if sweep:
            fit.record_sweep(timings, sweep, seed, _resolve(Device.cuda))
        fit.print_constants(timings)


@app.command("doctor")
def doctor_command() -> None:
    """Check the versions, the devices, the assembler and the cache, and run a kernel on each device."""
    from stepwell.cli.doctor import run

    raise typer.Exit(0 if run() else 1)


cache_commands = typer.Typer(help="Show or clear what Stepwell keeps on disk.")
app.add_typer(cache_commands, name="cache")


@cache_commands.callback(invoke_without_command=True)
def show_by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        show()


@cache_commands.command()
def show() -> None:
    """Print the cache's folder, and the entries and size of each section."""
    with _plain_errors():
        from stepwell.cli import cache

        cache.show()


@cache_commands.command()
def clear(
    everything: Annotated[
        bool, typer.Option("--all", help="Remove tuning records too, which take long to measure again.")
    ] = False,
) -> None:
    """Remove the compiled kernels and graphs."""
    with _plain_errors():
        from stepwell.cli import cache

        cache.clear(everything)
