import bz2
import csv
import datetime as dt
import gzip
import io
import json
import lzma
import uuid
import zipfile
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from sdstream.errors import InputError
from sdstream.inputs.rows import Moment, read_row
from sdstream.inputs.units import as_numbers
from sdstream_cli.files import ordering
from sdstream_cli.files.cells import plain_numbers, read_columns, text_bytes
from sdstream_cli.files.datafile import open_file
from sdstream_cli.files.formats import base
from sdstream_cli.files.options import FileOptions

CLEAN = """\
day,amount,city,zip,y
2024-01-31,1234.5,São Paulo,02139,yes
2024-02-01,0.25,Oslo,10001,no
2024-02-02,,Lima,,yes
"""
SEMICOLONS = CLEAN.replace(",", ";")
COMMAS = SEMICOLONS.replace(".", ",")
HEADER, BODY = CLEAN.split("\n", 1)
RECORDS = list(csv.DictReader(io.StringIO(CLEAN)))
EXPECTED = [(read_row({k: v for k, v in r.items() if k != "y"}), r["y"]) for r in RECORDS]


def dated(pattern):
    text = SEMICOLONS
    for record in RECORDS:
        text = text.replace(record["day"], dt.date.fromisoformat(record["day"]).strftime(pattern))
    return text


def zipped(*texts):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for i, text in enumerate(texts):
            archive.writestr(f"{i}.csv", text)
    return buffer.getvalue()


def parquet(**columns):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer)
    return buffer.getvalue()


def workbook(**sheets):
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"default_date_format": "dd/mm/yy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for i, row in enumerate(rows):
                sheet.write_row(i, 0, row)
    return buffer.getvalue()


def row_of(batch, i):
    return batch[i] if isinstance(batch, list) else batch.row(i)


CELLS = [
    HEADER.split(","),
    [dt.date(2024, 1, 31), 1234.5, "São Paulo", "02139", "yes"],
    [dt.date(2024, 2, 1), 0.25, "Oslo", 10001, "no"],
    [dt.date(2024, 2, 2), None, "Lima", None, "yes"],
]
ARFF = """\
% A comment
@RELATION orders
@attribute day date "yyyy-MM-dd"
@attribute amount numeric
@attribute city {'São Paulo', Oslo, Lima}
@attribute zip string
@attribute y {yes, no}
@data
2024-01-31,1234.5,'São Paulo',02139,yes
2024-02-01,0.25,Oslo,10001,no
2024-02-02,?,Lima,?,yes
"""
SPACED = """\
day          amount  city         zip    y
2024-01-31   1234.5  "São Paulo"  02139  yes
2024-02-01     0.25  Oslo\t10001  no
2024-02-02        ?  Lima         NA     yes
"""


@pytest.fixture
def read(tmp_path):
    def read(content, target="y", features=(), classes=(), skip=0, **options):
        path = tmp_path / "events [1].dat"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with open_file(str(path), FileOptions(target, **options), features, classes) as file:
            rows = [
                (row_of(chunk.table, i), chunk.labels.values[chunk.labels.codes[i]])
                for chunk in file.chunks(skip)
                for i in range(len(chunk))
            ]
        assert len(rows) == file.rows - skip
        return rows

    return read


SAME = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": COMMAS,
    "thousands points": COMMAS.replace("1234", "1.234"),
    "thousands spaces": COMMAS.replace("1234", "1\u00a0234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("yes\n", "yes\r\n"),
    "no final newline": CLEAN.strip(),
    "spaces after separators": CLEAN.replace(",", ", "),
    "spaces before quotes": CLEAN.replace(",Oslo", ', "Oslo"'),
    "blank rows": CLEAN.replace("no\n", "no\n\n  \n,,,,\n,,\n") + "\n\n",
    "NA and ?": CLEAN.replace(",,L", ",NA,L").replace(",,y", ",?,y"),
    "target in capitals": CLEAN.replace(",y\n", ",Y \n"),
    "title rows": "Report,,,,\r\n\r\nMade,today\n" + CLEAN,
    "Excel's sep line": "sep=;\n" + SEMICOLONS,
    "a trailing separator": CLEAN.replace("\n", ",\n"),
    "pandas' index": f",{HEADER}\n" + "".join(f"7,{line}\n" for line in BODY.splitlines()),
    "a row of totals": CLEAN + "Total,1234.75,,,\n",
    "totals under the target too": CLEAN + "\nGrand total,1234.75,,,Total\n",
    "a short row of totals": CLEAN + "Total,1234.75\n",
    "notes under the table": CLEAN + "\nSource: our shop, 2024\nFigures are provisional\n",
    "a note that fills its row": CLEAN + ",,,,\nFigures are provisional,,,,\n",
    "a header row above the names": "X1,X2,X3,X4,X5\n" + CLEAN,
    "a row of groups above the names": "order,,place,place,outcome\n" + CLEAN,
    "a row of units below the names": f"{HEADER}\ndate,euros,name,code,verdict\n{BODY}",
    "two files joined": CLEAN.replace("no\n", f"no\n\ufeff{HEADER}\n"),
    "two files of spaces joined": SPACED.replace("no\n", "no\nday amount city zip y\n"),
    "a workbook that repeats its header": workbook(orders=[*CELLS[:3], CELLS[0], CELLS[3]]),
    "quoted tabs": CLEAN.replace(",", "\t").replace("Oslo", '"Oslo"'),
    "spaces": SPACED,
    "a JSON array": json.dumps(RECORDS, indent=1),
    "ARFF": ARFF,
    "a workbook": workbook(orders=CELLS),
    "a workbook with a cover, a title and totals": workbook(
        cover=[["Our orders"]],
        orders=[["Orders"], [], *([None, *row] for row in [*CELLS, ["Total", 1234.75]])][1:],
    ),
    "day first": dated("%d/%m/%Y"),
    "month first with times": dated("%m/%d/%Y %H:%M"),
    "month names": dated("%d %b %Y"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode(), 1),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zip": zipped(CLEAN),
    "JSON Lines": "\n\n".join(map(json.dumps, RECORDS)).replace('"0.25"', "0.25"),
    "Parquet": parquet(
        day=[dt.date.fromisoformat(r["day"]) for r in RECORDS],
        amount=[Decimal("1234.5"), Decimal("0.25"), None],
        city=pa.array([r["city"] for r in RECORDS]).dictionary_encode(),
        zip=["02139", "10001", None],
        y=["yes", "no", "yes"],
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_people_save_it_gives_the_clean_files_rows(read, name):
    rows = read(SAME[name])
    assert rows == EXPECTED
    assert type(rows[0][0]["day"]) is Moment


REFUSED = {
    "is empty": "",
    "has no rows": HEADER,
    "line 3 has 4 fields": CLEAN.replace("Oslo,", ""),
    "line 6 has 6 fields": CLEAN.replace("Oslo", '"Os\nl\no"').replace("Lima", "Li,ma"),
    "line 3 has a stray or unclosed quote": CLEAN.replace(",no", ',"no'),
    "line 2 is not UTF-8.*--encoding": CLEAN.encode("cp1252"),
    "line 1 is not UTF-8": CLEAN.encode("utf-16"),
    "line 1, the header, has 2 columns 'zip'": CLEAN.replace("city", "zip"),
    "no column 'y'; did you mean 'yy'": CLEAN.replace(",y\n", ",yy\n"),
    r"'1,234' \(line 3\).*--decimal": "a;y\n5;p\n1,234;q\n",
    r"'1,5' \(line 2\) and '2.5' \(line 3\)": "a;y\n1,5;p\n2.5;q\n",
    "line 2: '01/02/2024'.*--date-format": "a,y\n01/02/2024,p\n",
    "line 4: column 'y' is not a class": "a,y\n1,2\n\n1,2.5\n",
    "not a class: 99 rows hold 99": "a,y\n" + "".join(f"1,{i}\n" for i in range(99)),
    "row of totals": "a,y\n" + "1,1\n1,0\n" * 15 + "30,15\n",
    "no row has a label": "a,y\n1,\n",
    "sorted by its target.*--shuffle": "a,y\n" + "1,p\n" * 20 + "1,q\n" * 20,
    "line 3: 'a' is over 65,536 bytes": "a,y\n1,p\n" + "x" * 70_000 + ",q\n",
    "line 101 is over 524,288 bytes": "a,y\n" + "1,p\n" * 99 + "x" * 3_000_000,
    "line 2 has 2 fields": "y\n1,5\n2,5\n",
    "no column left": "y\np\n",
    "line 2 is not one JSON object": '{"y": 1}\n{"y": 2,}\n',
    "line 2: .*nested over": '{"y": 1}\n{"y": 2, "a": %s}\n' % ("[" * 99 + "]" * 99),
    "line 2: .*not valid Unicode": '{"y": 1}\n{"y": 2, "a": "\\ud800"}\n',
    "two values for 'a.b'": '{"y": 1, "a.b": 1, "a": {"b": 2}}\n',
    "row 2 is not a JSON object": '[{"y": 1}, 2]',
    "is one JSON object of many lines": json.dumps({"rows": RECORDS}, indent=1),
    "row 1 is not a JSON object": "[[1, 2]]",
    "line 2 is not JSON": '[{"y": 1},\n]',
    "line 1 looks like data.*--no-header": BODY,
    "line 1 looks like data, not": "1.5,y\n0.5,n\n2.5,y\n",
    "line 5 has 2 fields": CLEAN + "2024-02-03,7\n",
    "line 3 has 1 fields": CLEAN.replace("2024-02-01", "Source: our shop\n2024-02-01"),
    "not valid ARFF.*line 10": ARFF.replace("0.25,Oslo", "0.25,Rome"),
    "not valid LIBSVM": "1 1:1\n0 2:1 1:1\n",
    "cannot be read as a workbook": b"\xd0\xcf\x11\xe0" + bytes(600),
    "cannot be read": gzip.compress(CLEAN.encode())[:-12],
    "cannot be unpacked.*method": zipped(CLEAN).replace(b"\x14\0\0\0\0\0", b"\x14\0\0\0\x09\0"),
    "no column 'y'; its columns are 'a', 'b', 'paid'": "a,b,paid\n1,,n\n2,p,y\n3,q,n\n",
    "not a class: 60 rows hold 60": "a;y\n" + "".join(f"1;{i},5\n" for i in range(60)),
    "an archive of 2 files": zipped(CLEAN, CLEAN),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_faulty_or_ambiguous_file_is_refused_with_its_name_and_the_cause(read, cause):
    with pytest.raises(InputError, match=rf"events \[1\].dat: .*{cause}"):
        read(REFUSED[cause])


def test_options_settle_what_the_file_does_not(read):
    assert read(CLEAN.encode("utf-16"), encoding="utf-16") == EXPECTED
    assert read("a;y\n1,234;p\n", decimal=",") == [({"a": 1.234}, "p")]
    assert read("a;y\n1,234;p\n", decimal=".") == [({"a": 1234}, "p")]
    assert read("a,y\n02/01/1970,p\n", date_format="%d/%m/%Y") == [({"a": 86400}, "p")]
    assert read('{"y": 2, "b": true, "a": [1]}\n', ignore=("A",)) == [({"b": 1}, 2)]


def test_a_column_called_par1_does_not_make_a_file_parquet(read):
    assert read("PAR1,y\n1,p\n") == [({"PAR1": 1}, "p")]


def test_a_short_year_among_long_ones_is_not_taken_for_the_first_century(read, capsys):
    assert read("a,y\n31/01/2024,p\n30/01/2024,p\n01/02/24,q\n")[2] == ({"a": "01/02/24"}, "q")
    assert "'01/02/24' is read as a category" in capsys.readouterr().err


def test_an_accent_means_the_same_in_names_and_labels_however_it_is_saved(read):
    assert read("e\u0301,y\n1,e\u0301\n", features=["\xe9"]) == [({"\xe9": 1}, "\xe9")]


def test_a_file_that_changes_gives_the_rows_that_were_checked(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text(CLEAN)
    with open_file(str(path), FileOptions("y")) as file:
        for text in (CLEAN + BODY, HEADER):
            path.write_text(text)
            assert sum(map(len, file.chunks())) == 3


def test_labels_that_are_all_new_to_the_model_are_pointed_out(read, capsys):
    read("a,y\n1,1\n2,0\n", classes=[True, False])
    assert not capsys.readouterr().err
    read("a,y\n1,yes\n2,no\n", classes=[True, False])
    assert "new class to the model: 'no', 'yes'" in capsys.readouterr().err


def test_one_column_settles_the_spelling_of_another(read):
    assert read("a;b;c;d;y\n1,234;0,5;02/01/1970;13/01/1970;p\n") == [
        ({"a": 1.234, "b": 0.5, "c": 86400, "d": 12 * 86400}, "p")
    ]


@pytest.mark.parametrize("line", ["{a},{y}\n", '{{"a": {a}, "y": {y}}}\n'])
def test_a_column_may_turn_to_text_at_row_100_000(read, line):
    text = "".join(line.format(a=i, y=i % 2) for i in range(100_000)) + line.format(a='"x"', y=0)
    header = "" if '"' in line else "a,y\n"
    assert read(header + text, skip=99_999) == [({"a": 99_999}, 1), ({"a": "x"}, 0)]


TEXTS = st.one_of(
    st.text("0123456789+-.eE", max_size=20),
    st.floats().map(repr),
    st.integers(-(2**60), 2**60).map(str),
    st.datetimes(dt.datetime(1890, 1, 1), dt.datetime(2210, 1, 1)).map(str),
    st.from_regex(
        r"20[0-9]{2}-[01][0-9]-[0-3][0-9](T[0-2][0-9]:[0-6]0(:[0-6]0)?)?Z?", fullmatch=True
    ),
    st.sampled_from([None, "NA", "?", "null", "inf", "true", "0x10", "1_000", "\u0663"]),
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.lists(TEXTS, min_size=1, max_size=4) | st.lists(st.text("/019:", max_size=2), min_size=1))
def test_text_in_a_file_means_what_it_means_in_a_row(texts):
    column = pa.array(["77", *texts], pa.string())[1:]
    for form in filter(None, (column, plain_numbers(column, text_bytes(column)))):
        table = read_columns({"a": form}, {}, len(texts))
        assert [table.row(i) for i in range(len(texts))] == [read_row({"a": t}) for t in texts]


def test_labels_take_their_natural_type_or_that_of_the_models_class(read):
    text = "a,y\n1,1\n1,2.0\n1,007\n1,FALSE\n1,2024-01-01\n"
    assert repr([y for _, y in read(text)]) == "[1, 2, '007', False, '2024-01-01']"
    assert repr([y for _, y in read(text, classes=["1", "False"])][::3]) == "['1', 'False']"


def test_a_label_in_other_capitals_is_the_models_class_unless_the_file_has_both(read, capsys):
    assert read("a,y\n1,Spam\n", classes=["spam"]) == [({"a": 1}, "spam")]
    assert [y for _, y in read("a,y\n1,CO\n1,Co\n", classes=["Co"])] == ["CO", "Co"]
    assert "different classes: CO, Co" in capsys.readouterr().err


def test_rows_without_a_label_are_counted_and_reported(read, capsys):
    assert read("a,y\n1,p\n2,\n3,NA\n4,q\n") == [({"a": 1}, "p"), ({"a": 4}, "q")]
    assert "no label: 2" in capsys.readouterr().err


def test_a_stray_word_among_numbers_is_pointed_out(read, capsys):
    assert read("a,y\n1,p\n#REF!,q\n3,p\n")[1] == ({"a": "#REF!"}, "q")
    assert "column 'a' has text among its numbers; '#REF!'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["$1,200", "$950"], [1200, 950]),
        (["7.69%", "12%"], [7.69, 12]),
        (["5 kg", "1 200 kg", "1,000.5 kg"], [5, 1200, 1000.5]),
        (["1.200 €", "7,5 €"], [1200, 7.5]),
    ],
)
def test_amounts_with_a_unit_are_numbers_in_the_files_spelling(read, capsys, cells, numbers):
    rows = read("a;y\n" + "".join(f"{cell};p\n" for cell in cells))
    assert [x["a"] for x in as_numbers([x for x, _ in rows])] == numbers
    assert not capsys.readouterr().err


def test_digits_in_groups_are_numbers_only_if_a_decimal_mark_is_known(read, capsys):
    assert read("a,y\n1 200,p\n") == [({"a": "1 200"}, "p")]
    assert "give --decimal ." in capsys.readouterr().err
    assert read("a,y\n1 200,p\n", decimal=".") == [({"a": 1200}, "p")]


def test_a_column_that_mixes_units_is_pointed_out(read, capsys):
    read("a,y\n5 kg,p\n500 g,q\n")
    assert "mixes units, as in '5 kg' and '500 g'" in capsys.readouterr().err


def test_recurring_ids_are_suggested_as_entities_and_text_draws_no_remark(read, capsys):
    rows = (f"{i % 70},{i % 70},T{i % 300},o{i},words of row {i},{i % 2}\n" for i in range(900))
    text = "customerId,account_age,till,order,review,y\n" + "".join(rows)
    read(text)
    [remark] = capsys.readouterr().err.splitlines()
    assert "--entities customerId,till would" in remark
    read(text, entities=("till",))
    assert not capsys.readouterr().err


def test_quotes_in_a_file_of_tabs_swallow_no_row(read):
    texts = ['"Best tablet', "plain", 'a screen of 12"', '"so-so" at best', 'only "']
    rows = read("text\ty\n" + "".join(f"{text}\tp\n" for text in texts))
    assert [x["text"] for x, _ in rows] == texts
    quoted = 'text\ty\n"two\nlines"\tp\n"a ""tab""\there"\tq\nplain\tp\n'
    assert [x["text"] for x, _ in read(quoted)] == ["two\nlines", 'a "tab"\there', "plain"]


def test_a_file_without_a_header_keeps_its_first_row(read):
    expected = [({"1": 5.1, "2": 3.5}, "setosa"), ({"1": 7, "2": 3.2}, "versicolor")]
    for text in ("5.1,3.5,setosa\n7,3.2,versicolor\n", " 5.1  3.5 setosa\n 7 3.2 versicolor\n"):
        for target in ("3", "last"):
            assert read(text, target, no_header=True) == expected
    assert read("2020,2021,2\n5,6,1\n7,8,2\n", "2", header_row=1)[0] == ({"2020": 5, "2021": 6}, 1)
    assert read("0,1\n5,1\n7,0\n", "1")[0] == ({"0": 5}, 1)


def test_what_is_left_out_around_the_table_is_said(read, capsys):
    read(f"{HEADER}\ndate,euros,name,code,verdict\n{BODY}Total,1234.75,,,3\nSource: us\n")
    said = capsys.readouterr().err
    assert "line 2 is left out" in said and "'Total 1234.75 3'" in said and "'Source: us'" in said


def test_a_last_row_that_only_looks_like_a_total_is_kept(read):
    rows = read("brand,price,y\nTotal,1.5,0\nShell,1.6,1\nTotal,1.7,1\n")
    assert rows[-1] == ({"brand": "Total", "price": 1.7}, 1)
    assert read("a,y\n1,Good\n2,Poor\n3,Average\n")[-1] == ({"a": 3}, "Average")


@pytest.mark.parametrize(
    "text",
    [
        "a,y\n1,p\n2,q\n3,Total\n",
        "y,a\np,1\nq,2\nMean,1.5\n",
        "y,a\np,1\nq,2\nAll figures are rounded.,\n",
        "a,y\nWhich colour is it?,Did you buy it?\n" + "red,p\nblue,q\n" * 5,
    ],
)
def test_text_around_the_table_never_becomes_a_class(read, text):
    assert {y for _, y in read(text)} == {"p", "q"}


def test_libsvm_has_zeros_for_what_a_row_or_the_whole_file_leaves_out(read):
    rows = read("+1 1:0.5 3:2 # a remark\n-1 3:1e2\n", features=["1", "2", "3"])
    assert rows == [({"1": 0.5, "2": 0, "3": 2}, 1), ({"1": 0, "2": 0, "3": 100}, -1)]


def test_a_sheet_can_be_named(read):
    book = workbook(old=[["a", "y"], [1, "p"]], new=[["a", "y"], [0.100000000001, True]])
    assert read(book, sheet="NEW") == [({"a": 0.100000000001}, True)]
    with pytest.raises(InputError, match="no sheet 'x', only 'new', 'old'"):
        read(book, sheet="x")


EVENTS = [
    {"user": {"id": 7, "home": {"town": "Cork"}}, "tags": ["new", "gift"], "at": [1.5, 2.5]},
    {"user": {"id": 8, "home": None}, "tags": [], "at": [3.5, 4.5]},
    {"user": None, "tags": None, "at": [5.5, 6.5]},
]


@pytest.mark.parametrize("ignore", [(), ("tags",), ("user", "tags")])
@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_nested_values_mean_what_they_mean_in_a_row(read, form, ignore):
    events = [event | {"outcome": {"paid": i % 2}} for i, event in enumerate(EVENTS)]
    content = "\n".join(map(json.dumps, events))
    if form == "parquet":
        content = parquet(**pa.Table.from_pylist(events).to_pydict())
    expected = [read_row({k: v for k, v in e.items() if k not in ignore}) for e in EVENTS]
    assert read(content, "outcome.paid", ignore=ignore) == list(
        zip(expected, [0, 1, 0], strict=True)
    )


def test_json_may_hold_pythons_nan_and_change_its_keys_order_and_types(read):
    text = '{"a": NaN, "b": 1, "y": 1}\n{"y": 0, "b": {"c": 2}, "a": true}\n{"b": "x", "y": 1}\n'
    assert read(text) == [({"b": 1}, 1), ({"a": 1, "b.c": 2}, 0), ({"b": "x"}, 1)]


@pytest.mark.parametrize(
    "odd",
    [
        '{"n": 1.5, "s": "2024-01-31", "u": {"k": null}, "t": [], "y": 0}',
        '{"n": "x", "s": 5, "u": 3, "t": [1, "a"], "y": 0}',
        '{"n": NaN, "s": "\\ud83d\\ude00", "new": true, "y": 0}\n',
    ],
)
def test_a_line_far_into_a_file_of_json_is_read_as_it_would_be_alone(read, odd):
    usual = '{"n": 1, "s": "x", "u": {"k": 2}, "t": ["a"], "y": 1}\n'
    rows = read(usual * 2000 + odd + "\n" + usual * 5000)
    assert rows == read(usual) * 2000 + read(odd) + read(usual) * 5000
    for faulty in ('{"s": "\\udc00", "y": 1}', '{"y":\n1}', '{"y": 1} {"y": 1}', "null", '{"n"'):
        with pytest.raises(InputError, match="line 2001"):
            read(usual * 2000 + faulty)


def test_the_rarer_types_of_parquet_are_read(read):
    last_day, name = dt.datetime(9999, 12, 31), uuid.UUID(int=77)
    columns = {
        "until": [last_day],
        "uuid": pa.array([name.bytes], pa.uuid()),
        "text": ["São".encode()],
        "bytes": [b"\xff\x00"],
        "span": [dt.timedelta(minutes=1.5)],
        "map": pa.array([[("k", 2)]], pa.map_(pa.string(), pa.int8())),
        "y": [b"p"],
    }
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer, use_deprecated_int96_timestamps=True)
    plain = {
        "until": last_day,
        "uuid": name,
        "text": "São",
        "bytes": "ff00",
        "span": 90,
        "map.k": 2,
    }
    assert read(buffer.getvalue()) == [(read_row(plain), "p")]
    buffer = io.BytesIO()
    pl.DataFrame({"a": pl.Series([-2, 300], dtype=pl.Int128), "y": [0, 1]}).write_parquet(buffer)
    assert read(buffer.getvalue()) == [({"a": -2}, 0), ({"a": 300}, 1)]


@pytest.mark.parametrize("usual", [7, 0.5])
def test_long_integers_in_json_are_ids_as_in_csv(read, usual):
    cards = [2**60, 2**60 + 1, usual]
    for before in ([], [usual] * 5_000):  # later blocks go to another parser
        rows = [{"card": card, "y": i % 2} for i, card in enumerate(before + cards)]
        for content in (json.dumps(rows), "\n".join(map(json.dumps, rows))):
            assert [x["card"] for x, _ in read(content)[-3:]] == [*map(str, cards[:2]), usual]


def test_the_lower_header_row_may_name_the_target_like_a_class(read):
    rows = read("order,order,outcome\na,b,fraud\n1,2,fraud\n3,4,ok\n5,6,fraud\n", target="fraud")
    assert rows[0] == ({"a": 1, "b": 2}, "fraud")


def test_a_row_is_kept_if_it_equals_names_that_are_figures(read):
    assert len(read("0,1\n5,0\n0,1\n6,0\n", target="1")) == 3


def test_long_ids_of_entities_are_not_rounded_together(read):
    content = parquet(card=[2**60, 2**60 + 1], y=[0, 1])
    for options in (
        {"entities": ("CARD",)},
        {"categorical": ("card",)},
        {"model_codes": ("card",)},
    ):
        assert [x["card"] for x, _ in read(content, **options)] == [str(2**60), str(2**60 + 1)]


def test_times_may_be_a_little_out_of_order_but_not_far(read):
    def text(times):
        return "t,y\n" + "".join(f"{t},{t % 2}\n" for t in times)

    assert len(read(text([10**9, *(t ^ 3 for t in range(400))]), time="t")) == 401
    with pytest.raises(InputError, match=r"line 202: 't' goes back in time.*--order-by"):
        read(text([*range(200, 400), *range(200)]), time="t")


def test_a_label_with_a_stray_point_is_pointed_out(read, capsys):
    read("a,y\n1,ok\n2,ok.\n")
    assert "different classes: ok, ok." in capsys.readouterr().err


def test_columns_take_the_models_spelling_of_their_names(read):
    assert read("AMOUNT,y\n1,p\n", features=["Amount"]) == [({"Amount": 1}, "p")]


@pytest.mark.parametrize("line", ["{t},{i},{y}\n", '{{"t": {t}, "i": {i}, "y": {y}, "k{y}": 1}}\n'])
def test_rows_are_ordered_or_shuffled_through_files(read, monkeypatch, line):
    monkeypatch.setattr(ordering, "BUCKET_ROWS", 64)
    monkeypatch.setattr(base, "CHUNK_ROWS", 50)
    times = np.random.default_rng(0).integers(0, 40, 300)
    text = "" if '"' in line else "t,i,y\n"
    text += "".join(line.format(t=t, i=i, y=i // 150) for i, t in enumerate(times))
    assert [x["i"] for x, _ in read(text, order_by="T")] == times.argsort(kind="stable").tolist()
    shuffled = read(text, shuffle=True)
    assert [x["i"] for x, _ in shuffled] == np.random.default_rng(1).permutation(300).tolist()
    assert all(y == x["i"] // 150 for x, y in shuffled)
    assert read(text, shuffle=True, skip=123) == shuffled[123:]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weight": "a"}, "line 3: 'a' is negative"),
        ({"model_time": "b"}, "line 3: 'b' is not a number or date"),
        ({"model_time": "c"}, "lacks 'c', which is the model's time column"),
        ({"entities": ("a",), "ignore": ("a",)}, "left out, but --entities needs it"),
        ({"order_by": "b"}, "line 3: 'b' is not a number or date"),
        ({"id": "b"}, "line 3: 'b' is empty"),
        ({"date_format": "%d/%m/%Y"}, "no column that starts with a date"),
        ({"order_by": "y"}, "in the order of its target"),
        ({"ignore": ("c",)}, "no column 'c'; its columns are 'a', 'b', 'y'"),
    ],
)
def test_a_column_that_cannot_serve_its_purpose_is_refused(read, options, cause):
    with pytest.raises(InputError, match=cause):
        read("a,b,y\n1,5,p\n-1,,q\n", **options)
