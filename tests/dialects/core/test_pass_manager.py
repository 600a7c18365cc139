import pytest

from stepwell import StepwellError
from stepwell.dialects.core.passes import Pass, PassManager
from stepwell.lowering.pipeline import check_skippable


def manager(**constraints):
    return PassManager("test", [Pass(name, print, **c) for name, c in constraints.items()])


def test_constraints_come_first_and_then_the_order_of_declaration():
    ordered = manager(a={"after": ("c",)}, b={}, c={}, d={"before": ("c",)}).ordered()
    assert [each.name for each in ordered] == ["b", "d", "c", "a"]


def test_a_cycle_is_named():
    with pytest.raises(StepwellError, match="a -> b"):
        manager(a={"after": ("b",)}, b={"after": ("a",)}).ordered()


def test_an_unknown_neighbour_is_named():
    with pytest.raises(StepwellError, match="no pass named ghost"):
        manager(a={"after": ("ghost",)}).ordered()


@pytest.mark.parametrize("name", ["place-barriers", "pipelin"])
def test_only_optional_passes_can_be_skipped(name):
    with pytest.raises(StepwellError, match=f"cannot skip {name}; .*pipeline"):
        check_skippable([name])
