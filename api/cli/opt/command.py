"""What `stepwell opt` does with its flags. Lowering needs torch, and reading and passes do not."""

import runpy
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.printer import print_ops
from stepwell.lowering.pipeline import Pipeline
from stepwell.lowering.settings import Observer, Settings, together
from stepwell.text.filecheck import check_output, named_passes
from stepwell.text.passes import level_of, run_passes, scheduled_target
from stepwell.text.reading import read_module


@dataclass(frozen=True)
class Request:
    text: str
    file: str
    passes: Sequence[str] = ()
    to: str | None = None
    target: str | None = None
    skip: Sequence[str] = ()
    print_after_all: bool = False
    sources: bool = False
    check: bool = False
    html: Path | None = None
    sizes: Mapping[str, int] | None = None


class _Printer(Observer):
    reads_code = False

    def __init__(self, request: Request) -> None:
        self.sources, self.text = request.sources, ""

    def changed(self, level: str, step: str, module: Module) -> None:
        before, self.text = self.text, print_ops(module, self.sources)
        shown = ": no change" if before == self.text else f"\n{self.text}"
        print(f"# after {level}/{step}{shown}", file=sys.stderr)


class _Verifier(Observer):
    """Being watched makes a pipeline verify the IR after every pass."""

    reads_code = False


def load_extensions(paths: Sequence[Path]) -> None:
    for path in paths:
        runpy.run_path(str(path))


def _settings(request: Request, module: Module, usual: str) -> Settings:
    chosen = scheduled_target(module)
    if chosen and request.target and chosen != request.target:
        raise StepwellError(f"its kernels are scheduled for {chosen}, so --target cannot be {request.target}")
    target = (
        request.target
        or chosen
        or {"cpu": "cpu", "gpu": "sm_90", "ptx": "sm_90"}.get(request.to or "", usual)
    )
    return Settings(target, skip_passes=frozenset(request.skip))


def _observer(request: Request) -> Observer:
    return _Printer(request) if request.print_after_all else _Verifier()


def _lower(request: Request, module: Module, settings: Settings) -> str:
    from stepwell.backends.compile.driver import lower_module
    from stepwell.report import Report
    from stepwell.report.recording import Recording

    if request.to == "loop" and level_of(module) in ("gpu", "cpu"):
        raise StepwellError("its kernels are already below the loop level")
    recording = Recording(settings.target)
    recording.require_level(request.to or "loop")
    with recording.recorder(module, settings) as recorder:
        observer = together(recorder, _observer(request))
        if request.to == "loop" and not request.html:
            Pipeline(settings, observer).to_loops(module)
        else:
            lower_module(module, settings, observer)
    if request.html:
        Report(recording).save_html(request.html)
    return recording.text(request.to, request.sources) if request.to else ""


def _transform(request: Request, module: Module, settings: Settings) -> str:
    passes = request.passes or (named_passes(request.text, request.file) if request.check else ())
    run_passes(module, passes, Pipeline(settings, _observer(request)))
    return (
        _lower(request, module, settings)
        if request.to or request.html
        else print_ops(module, request.sources)
    )


def transform(request: Request) -> str:
    """The text after the passes and the lowering that are asked for. A failed check raises."""
    module = read_module(request.text, request.file)
    output = _transform(request, module, _settings(request, module, "sm_90"))
    if request.check:
        check_output(request.text, output, request.file)
    return output


def _machine(request: Request, module: Module) -> Settings:
    """For running here. Without a GPU, `device` stays the CPU."""
    import torch

    from stepwell.frontend.options import Options

    if not torch.cuda.is_available():
        return _settings(request, module, "cpu")
    gpu = torch.device("cuda", torch.cuda.current_device())
    settings = _settings(request, module, Options().settings(gpu).target)
    if settings.target == "cpu":
        return settings
    return Options(target=settings.target, skip_passes=settings.skip_passes).settings(gpu)


def run(request: Request) -> tuple[bool, str]:
    """Whether the file, once transformed or else compiled, gives what its own level's interpreter does."""
    from stepwell.backends.compile.driver import compile_module, lower_module
    from stepwell.cli.opt.harness import Harness, with_entry
    from stepwell.debugging.steps import interpret_step

    module = with_entry(read_module(request.text, request.file))
    harness, settings, level = (
        Harness(module, request.sizes or {}),
        _machine(request, module),
        level_of(module),
    )
    reference, device = interpret_step(module), "cpu"
    _transform(request, module, settings)
    if request.to in ("loop", "gpu", "cpu") or (request.passes and not request.to):
        subject, executable = f"the {level_of(module)} IR that results", interpret_step(module)
    elif settings.target == "cpu" or settings.device != "cpu":
        subject = f"native code on {settings.device}"
        executable, device = compile_module(module, settings, _observer(request)), settings.device
    else:
        lower_module(module, settings, _observer(request))
        subject, executable = f"the emulator of {settings.target}", interpret_step(module)
    verdicts = list(harness.compare(executable, device, reference))
    lines = [f"{subject}, against the interpreter of the file's {level} IR", *(text for _, text in verdicts)]
    return all(agrees for agrees, _ in verdicts), "".join(f"{line}\n" for line in lines)


def time(request: Request) -> str:
    from stepwell.backends.compile.driver import lower_module
    from stepwell.cli.opt.harness import Harness, with_entry
    from stepwell.report import Report
    from stepwell.report.recording import Recording
    from stepwell.report.timing import Stopwatch

    module = with_entry(read_module(request.text, request.file))
    harness, settings = Harness(module, request.sizes or {}), _machine(request, module)
    if settings.target != "cpu" and settings.device == "cpu":
        raise StepwellError(f"timing kernels for {settings.target} needs a GPU, and torch finds none")
    run_passes(module, request.passes, Pipeline(settings, _observer(request)))
    recording = Recording(settings.target)
    recording.stopwatch = Stopwatch()
    timed = recording.stopwatch.compile(Module(*(op.clone({}) for op in module)), settings)
    harness.run(timed, settings.device)
    with recording.recorder(module, settings) as recorder:
        lower_module(module, settings, recorder)
    report = Report(recording)
    if request.html:
        report.save_html(request.html)
    return f"{report}\n"
