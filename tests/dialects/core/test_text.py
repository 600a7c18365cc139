"""Text parses back, and text that is wrong gets a message with its line."""

import os
import random
import re
from functools import reduce
from pathlib import Path

import pytest

import stepwell
from stepwell.dialects.core.errors import IRError
from stepwell.dialects.core.parser import parse_module

STORED = sorted(Path(__file__).parent.glob("format_*/*.sw"))

KERNEL = """stepwell 1
loop.kernel @double sizes(n) (%x: f32[n]{1}, %y: f32[n]{1}) {
  loop.stage parallel(i < n) {
    %a = loop.load %x[i]
    %b = add %a, %a
    loop.store %y[i], %b
  }
}
"""


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_files_of_every_format_version_open_whole(path):
    assert str(stepwell.parse(path.read_text())) == path.read_text()


@pytest.mark.parametrize(
    "retyped",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("  ", "\t").replace("\n", "  \n\n"),
        lambda text: "# a comment\n" + text.replace("%a, %a", "%a,%a  # twice").rstrip(),
        lambda text: text.replace("\n", "  # a form feed \f or a separator \u2028 ends no comment\r"),
    ],
)
def test_editors_may_save_text_their_own_way(retyped):
    assert str(stepwell.parse(retyped(KERNEL))) == str(stepwell.parse(KERNEL))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("stepwell 1", "stepwell 99", "line 1: this is format version 99"),
        ("stepwell 1\n", "", "line 1: expected the format version"),
        ("@double", "@my.double", "line 2: .*only letters, digits and _"),
        ("loop.load", "loop.lode", "line 4: `loop.lode` is not an op; did you mean `loop.load`"),
        ("%x[i]", "%x[j]", "line 4: expected a symbol that is in scope, found `j`"),
        ("add %a, %a", "add %a, %c", "line 5: expected a value that is in scope, found `%c`"),
        ("add %a, %a", "add %a", "line 5: add: takes 2 operands"),
        ("add %a, %a", "add %a, %a : i32", r"line 5: the results of this add are \(f32\)"),
        ("%x[i]", "%x[i] if i - 1 < n", "line 4: i - 1 may be negative"),
        ("%x[i]", "%x[i, 0]", "line 4: loop.load: .* needs 1 indices"),
        ("%y[i], %b", "%x[n - 1 - i], %b", "line 2: .*loads from a buffer that it stores to elsewhere"),
        ("  }\n}\n", "  }\n", "expected `}`, found the end of the text"),
    ],
)
def test_mistakes_are_named(old, new, message):
    with pytest.raises(IRError, match=message):
        stepwell.parse(KERNEL.replace(old, new))


def test_special_numbers_survive():
    constants = "\n".join(
        f"%{n} = const {number} : f32[]" for n, number in enumerate(["-0.0", "nan", "-inf", "1e-45"])
    )
    text = str(stepwell.parse(f"stepwell 1\ngraph.func @f () {{\n{constants}\nreturn\n}}"))
    assert all(f"const {number} " in text for number in ("-0.0", "nan", "-inf", "1.401298464324817e-45"))
    assert str(stepwell.parse(text)) == text


@pytest.mark.parametrize(
    ("old", "new", "location"),
    [
        ("%x[i]", "%x[j]", "4:23"),
        ("    %b = add %a, %a", "\t%b = add %a", "5:7"),
        ("%x[i]", "%x[i, 0]", "4:10"),
        ("%x[i]", "%x[i // 0]", "4:28"),
        ("%x[i]", "%x[i", "4:24"),
        ("  }\n}\n", "  }\n", "7:4"),
    ],
)
def test_an_error_in_a_file_has_its_line_and_column(old, new, location):
    for newline in ("\n", "\r\n"):
        with pytest.raises(IRError, match=f"^k.sw:{location}: ") as raised:
            parse_module(KERNEL.replace(old, new).replace("\n", newline), "k.sw")
        *_, excerpt, caret = str(raised.value).splitlines()
        assert caret.index("^") == int(location.split(":")[1]) + 1 <= len(excerpt)


def loading(index):
    return KERNEL.replace("sizes(n)", "sizes(n, a, b, c, d)").replace("%x[i]", f"%x[{index}]")


def doubled_in_length(times):
    return reduce(lambda index, _: f"(({index})*(a + b) // c)", range(times), "i")


PAST_A_LIMIT = {
    "regions": (
        lambda: "stepwell 1\n" + "loop.nest {\n" * 100_000,
        "line 66: .* deeper than the limit of 64",
    ),
    "brackets": (lambda: loading("(" * 100_000), "nested deeper"),
    "signs": (lambda: loading("-" * 100_000), "nested deeper"),
    "divisions": (lambda: loading("i" + " % a // b" * 10_000), "nested deeper"),
    "digits": (lambda: loading("9" * 100_000), "limit of 40 digits"),
    "product": (lambda: loading(" * ".join(["9" * 30] * 9)), "limit of 40 digits"),
    "coefficient": (lambda: loading(f"(i{f' * {10**39}' * 60}) * (n{f' * {10**39}' * 60})"), "40 digits"),
    "terms": (lambda: loading(" * ".join(["(n + a + b + c + d)"] * 40)), "more terms than the limit"),
    "sum": (lambda: loading(" + ".join(f"n // {k}" for k in range(2, 100_000))), "more terms than the limit"),
    "index": (lambda: loading(doubled_in_length(14)), "or 65536 characters"),
    "rank": (lambda: KERNEL.replace("f32[n]", f"f32[{'1, ' * 10_000}n]"), "dimensions than the limit of 64"),
    "size": (lambda: KERNEL + "#" * (32 << 20), "longer than the limit of 32 MiB"),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_what_is_past_a_limit_is_refused(limit):
    text, message = PAST_A_LIMIT[limit]
    with pytest.raises(IRError, match=message):
        stepwell.parse(text())


@pytest.mark.parametrize(
    "text",
    [
        lambda: loading(doubled_in_length(14)),
        lambda: loading("i" + " % a // b" * 40),
        lambda: loading("(" * 100 + "i" + ")" * 100),
        PAST_A_LIMIT["size"][0],
    ],
    ids=["index", "divisions", "brackets", "size"],
)
def test_the_compiler_reads_its_own_text_past_the_limits(text):
    with pytest.raises(IRError, match="limit"):
        stepwell.parse(text())
    assert "loop.store" in str(parse_module(text()))


def test_a_file_may_have_an_index_as_long_as_a_reshape_of_dynamic_sizes_makes():
    assert 10_000 < len(str(stepwell.parse(loading(doubled_in_length(10))))) < 20_000


ODD = [*'"\\{}([]\n\0%\u00b2\u0663', "-1", "0", "1e999", "nan", "none", "%0", "true", "9" * 30]


def mutated(text, chance):
    """A token or two are dropped, doubled, or replaced by another of the file or by an odd one."""
    tokens = re.findall(r"%?[\w.]+|\s+|.", text)
    for _ in range(chance.randint(1, 2)):
        position = chance.choice([n for n, token in enumerate(tokens) if token.strip(" ")])
        old = tokens[position]
        alike = [token for token in tokens if token[:1].isalpha() == old[0].isalpha() and token.strip()]
        tokens[position] = chance.choice(["", old * 2, chance.choice(ODD), *chance.choices(alike, k=4)])
    return "".join(tokens)


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_a_mutated_file_is_refused_with_its_place_or_prints_back(path):
    chance, refused = random.Random(os.environ.get("STEPWELL_TEST_SEED", "0")), 0
    header, *functions = path.read_text().split("\n\n")
    for _ in range(trials := 20 * int(os.environ.get("STEPWELL_TEST_EXAMPLES", "5"))):
        chosen = [chance.choice(functions)]
        text = mutated("\n".join([header, *(functions if "host.launch" in chosen[0] else chosen)]), chance)
        try:
            printed = str(parse_module(text, "m.sw", has_limits=True))
        except IRError as error:
            assert re.match(r"m\.sw:\d+:\d+: ", str(error))
            refused += 1
        else:
            assert str(stepwell.parse(printed)) == printed
    assert refused > trials / 2
