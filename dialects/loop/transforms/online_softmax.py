"""Online softmax, as a rewrite that finds sums which need not wait for their maximum.

In `sum(exp(x - max(x)) * y)` the maximum only scales the sum. So both can run in one loop over `x`,
if the sum is rescaled whenever the running maximum grows.
"""

import math
from collections.abc import Sequence

from stepwell.dialects.core.ir import Block, Value
from stepwell.dialects.loop.analysis import as_contraction, cone, stages_behind
from stepwell.dialects.loop.ops import Read, Stage
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.scalar.ops import Cast, applied, constant_of

_RATES = {"exp": math.log2(math.e), "exp2": 1.0, "exp2_flush": 1.0}


def rescale_sums(body: Block) -> None:
    for stage in body.find(Stage):
        if stage.combiner is not Combiner.ADD or not stage.reduce:
            continue
        for maximum in stages_behind(stage.body):
            # A finite start keeps `x - maximum` from being NaN while every x so far is -inf.
            finite = maximum.combiner is Combiner.MAX and math.isfinite(maximum.initial or math.inf)
            same_loop = maximum.points_taken == stage.points_taken
            if finite and same_loop and (rate := _rate_of_terms(stage, maximum)):
                stage.update(maximum=maximum.result, rate=rate)


def depends_on(value: Value, source: Stage) -> bool:
    assert value.op is not None
    stage = next(value.op.ancestors())
    assert isinstance(stage, Stage)
    return source in stages_behind(cone(stage, [value.op]))


def _stage_read(value: Value) -> Stage | None:
    read = value.defined_by(Read)
    return read.stage if read else None


def _rate_of_terms(stage: Stage, maximum: Stage) -> float | None:
    """The rate, if each term is a weight, or a weight times a factor that ignores the maximum."""
    contraction = as_contraction(stage)
    factors = [factor.value for factor in contraction.factors] if contraction else [stage.value]
    weights = [factor for factor in factors if depends_on(factor, maximum)]
    return _rate(weights[0], maximum) if len(weights) == 1 else None


def _rate(value: Value, maximum: Stage) -> float | None:
    """The `r` for which `value` is `2**(r * (x - maximum))`, up to rounding."""
    if (source := _stage_read(value)) and not source.combiner:
        return _rate(source.value, maximum)
    if (cast := value.defined_by(Cast)) and cast.dtype.is_float:
        return _rate(cast.x, maximum)
    if (choice := applied(value, "select")) and constant_of(choice[2]) == 0:
        return None if depends_on(choice[0], maximum) else _rate(choice[1], maximum)
    for function, rate in _RATES.items():
        for exponent in applied(value, function):
            difference, scale = _scaled_difference(exponent)
            terms = [_stage_read(term) for term in difference]
            if (
                scale > 0
                and terms == [_stage_read(maximum.value), maximum]
                and terms[0]
                and set(maximum.reduce) <= set(terms[0].kept)
            ):
                return rate * scale
    return None


def _scaled_difference(exponent: Value) -> tuple[Sequence[Value], float]:
    """`x` and `y`, and the `r` for which the exponent is `(x - y) * r`, which it may have multiplied out."""
    if factors := applied(exponent, "mul"):
        return applied(factors[0], "sub"), constant_of(factors[1]) or 0
    if terms := applied(exponent, "fma"):
        x, rate, shift = terms
        for factors in (applied(each, "mul") for each in applied(shift, "neg")):
            if factors and factors[1] is rate and (choice := applied(rate, "select")):
                return (x, factors[0]), constant_of(choice[1]) or 0
    return applied(exponent, "sub"), 1
