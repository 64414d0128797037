"""Every row of a table is used, or the file is refused with its line and cause."""

from pathlib import Path

import pytest

from sennit import pack

from .tools import HEADER

COLUMNS = HEADER.strip()
LOG_TITLE = "# Calls that no tuned row served, for `sennit tune --shapes`"


def row(tokens):
    return f"sm_80,108,mhc.post_pre,bf16,4,7168,{tokens},mhc_portable_bf16_any"


def used(*lines, delimiter=",", ending="\n"):
    """The batch size of each row that is used."""
    Path("t.csv").write_text("".join(line.replace(",", delimiter) + ending for line in lines))
    (plan,) = pack.plan("sm_80", ["t.csv"])["targets"]
    return [found["shape"]["tokens"] for found in plan["rows"]]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("note", ["#12", '"#12"', "# of 12", '"#12\nand 13"', "#", "#N/A"])
def test_a_note_may_start_with_a_hash(note, delimiter):
    lines = [
        f"note,{COLUMNS}",
        f"first,{row(1)}",
        "# A comment, still",
        f"{note},{row(2)}",
        "# And this,,,,,",
    ]
    assert used(*lines, delimiter=delimiter) == [1, 2]


def test_other_places_for_a_hash():
    assert used(f"#,{COLUMNS}", f"#1,{row(1)}", f"#2,{row(2)}") == [1, 2]
    assert used(f"by,note,{COLUMNS}", f",#12,{row(1)}", delimiter="\t") == [1]
    assert used(f"# {row(1)}", COLUMNS, f"#{row(2)}", row(3)) == [3]


def test_tuning_keeps_a_note_that_starts_with_a_hash():
    used(f"note,{COLUMNS}", f'"#12",{row(1)}')
    (call,) = pack.read_calls("t.csv")
    pack.record(call, "mhc_portable_bf16_n4", 1.0, "t.csv")
    assert Path("t.csv").read_text() == f"note,{COLUMNS}\n#12,{row(1).replace('_any', '_n4')}\n"


def test_rows_in_a_log_of_misses_are_used():
    calls = [LOG_TITLE, COLUMNS.removesuffix(",kernel"), row(1).rpartition(",")[0]]
    assert used(*calls) == []
    assert used(LOG_TITLE, COLUMNS, row(2), *calls) == [2]


@pytest.mark.parametrize(
    ("lines", "error"),
    [
        ([f"note,{COLUMNS}", "#12,sm_91,108,moe.experts,1"], "2: unknown target 'sm_91'"),
        ([COLUMNS, row(1).replace("sm_80", "#REF!")], "2: unknown target '#REF!'"),
        (["My rows", row(1), COLUMNS, row(2)], "2: the row stands above the header, which is on line 3"),
        ([f"#12,{row(1)}", f"note,{COLUMNS}"], "1: the row stands above the header"),
        ([COLUMNS.replace("target", "taget"), row(1), COLUMNS], "2: the row stands above the header"),
        ([f"{COLUMNS},note", f'{row(1)},"', f'{row(2)},"'], "2: a quote that opens here is closed on line 3"),
        (
            [f"note,{COLUMNS}", f'"a,{row(1)}', f'5",{row(2)}'],
            "2: a quote that opens here is closed on line 3",
        ),
        ([f'{COLUMNS},"note', f'{row(1)},5"'], "1: the line has both a header's names and a row's values"),
        ([f"{COLUMNS},us", f"{row(1)},1.5note,{COLUMNS}"], "2: the line has both"),
        (
            [
                "target,sm_count,op,kernel,dtype,streams,hidden,tokens,us,note",
                "sm_80,108,mhc.post_pre,mhc_portable_bf16_any,bf16,4,1024,1,024,9.5,",
            ],
            "2: .* so 1,024 could be one number or two",
        ),
        ([f"{COLUMNS},note", f'{row(1)},"two{{ending}}lines"', "oops"], "4: unknown target 'oops'"),
        # As aiter's are.
        (
            ["Tuned", "gfx,cu_num,M,N,K,kernelId,us", "gfx942,304,1,8,8,0,1.5"],
            "2: the header has no column 'op';",
        ),
        (["cu_num,M,N,K", "304,1,8,8"], "1: the header has no column 'target' or 'op';"),
        (["tile_m,knl_name", "32,gemm"], "1: found no header: .* 'op'"),
    ],
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_what_cannot_be_used_is_refused(lines, error, ending):
    with pytest.raises(RuntimeError, match=rf"t\.csv:{error}"):
        used(*(line.format(ending=ending) for line in lines), ending=ending)
