from unclone.backends.pte.stats import Stats
from unclone.backends.report import Report
from unclone.fx_passes import Decision
from unclone.scripts.display import decisions

THEIRS = "/env/site-packages/layers/block.py:3"
# Stats as the first reports of format 1 have them, without any later field.
OLDEST = {"instructions": 1, "delegate_calls": 0, "copies": 1, "bytes_copied": 8, "arena": 8}
REPORT = Report(
    "xnnpack",
    {},
    Stats(**OLDEST, file_size=100, methods=[]),
    [
        *[Decision("clone", "placed", "it lies in its source", 4096, THEIRS)] * 190,
        Decision("cumsum", "an action of a later version", "no matter", 2048, "mine.py:1"),
        Decision("conv2d", "declined", "it is not float32", 1024, THEIRS),
        Decision("layer_norm", "declined", "its rows are too long", 512, "mine.py:2"),
        Decision("cat", "kept", "its pieces interleave", 256, THEIRS),
        Decision("flip", "kept", "it rearranges elements", 8, "mine.py:3"),
    ],
)


def test_what_the_user_can_change_comes_first():
    order = [same[0].op for same in decisions.groups(REPORT.decisions)]
    assert order == ["flip", "layer_norm", "cumsum", "cat", "conv2d", "clone"]


def test_explain_lists_the_users_own_copies_and_then_what_was_declined():
    shown = decisions.explained(REPORT, top=None, everything=False)
    assert [line.strip() for line in shown if isinstance(line, str)][:6] == [
        "Copies that remain in your code: 1 (8 B). In installed packages: 1 (256 B).",
        "8 B  flip  mine.py:3",
        "why:   it rearranges elements",
        "Not optimized:  layer_norm  mine.py:2",
        "why:   its rows are too long",
        "",
    ]
    assert decisions.package_rows(REPORT)[1:] == [
        ["layers", "copy remains", "1", "256 B", "its pieces interleave"],
        ["layers", "not optimized", "1", "1.00 KiB", "it is not float32"],
    ]
