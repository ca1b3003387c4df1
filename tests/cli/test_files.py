import bz2
import csv
import datetime as dt
import gzip
import io
import json
import lzma
import zipfile
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdstream.errors import InputError
from sdstream.inputs.rows import Moment, read_row
from sdstream_cli.files import formats, ordering
from sdstream_cli.files.cells import read_columns
from sdstream_cli.files.datafile import open_file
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


@pytest.fixture
def read(tmp_path):
    def read(content, target="y", features=(), classes=(), skip=0, **options):
        path = tmp_path / "events [1].dat"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with open_file(str(path), FileOptions(target, **options), features, classes) as file:
            rows = [
                (chunk.table.row(i), chunk.labels.values[chunk.labels.codes[i]])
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
    "line 2: 'a' is not a number or text": '{"y": 1}\n{"y": 2, "a": [1]}\n',
    "is one JSON array": json.dumps(RECORDS, indent=1),
    "column 'a' holds list": parquet(a=[[1]], y=[1]),
    "cannot be read": gzip.compress(CLEAN.encode())[:-12],
    "cannot be unpacked.*method": zipped(CLEAN).replace(b"\x14\0\0\0\0\0", b"\x14\0\0\0\x09\0"),
    "no column 'y'; its columns are 'a', 'b', 'paid'": "a,b,paid\n1,,n\n2,p,y\n3,q,n\n",
    "not a class: 60 rows hold 60": "a;y\n" + "".join(f"1;{i},5\n" for i in range(60)),
    "save one table as CSV": zipped(CLEAN, CLEAN),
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


def test_a_file_that_changes_gives_the_rows_that_were_checked_or_an_error(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text(CLEAN)
    with open_file(str(path), FileOptions("y")) as file:
        path.write_text(CLEAN + BODY)
        assert sum(map(len, file.chunks())) == 3
        path.write_text(HEADER)
        with pytest.raises(InputError, match="became shorter"):
            list(file.chunks())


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
    table = read_columns({"a": pa.array(["77", *texts], pa.string())[1:]}, {}, len(texts))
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


@pytest.mark.parametrize("cell", ["${}.50", "{} kg", "{}%", "1 2{}"])
def test_numbers_with_units_are_pointed_out(read, capsys, cell):
    read("a,y\n" + "".join(f"{cell.format(i)},{i % 2}\n" for i in range(10, 40)))
    assert "column 'a' has numbers with units" in capsys.readouterr().err


def test_a_label_with_a_stray_point_is_pointed_out(read, capsys):
    read("a,y\n1,ok\n2,ok.\n")
    assert "different classes: ok, ok." in capsys.readouterr().err


def test_columns_take_the_models_spelling_of_their_names(read):
    assert read("AMOUNT,y\n1,p\n", features=["Amount"]) == [({"Amount": 1}, "p")]


@pytest.mark.parametrize("line", ["{t},{i},{y}\n", '{{"t": {t}, "i": {i}, "y": {y}, "k{y}": 1}}\n'])
def test_rows_are_ordered_or_shuffled_through_files(read, monkeypatch, line):
    monkeypatch.setattr(ordering, "BUCKET_ROWS", 64)
    monkeypatch.setattr(formats, "CHUNK_ROWS", 50)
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
        ({"time": "a"}, "line 3: 'a' goes back in time"),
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
