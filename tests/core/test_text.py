"""Text parses back, and text that is wrong gets a message with its line."""

from pathlib import Path

import pytest

import stepwell
from stepwell.dialects.core.errors import IRError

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
