"""CSV files, as people save them."""

import json
import shlex

import pytest

from tensorops import errors
from tensorops.service.cli import main, spreadsheets


def read(content, **stated):
    return spreadsheets.read(content, spreadsheets.Format(**stated))


@pytest.fixture
def evaluate(tmp_path, capsys):
    """The values that the command line reads, or else its message."""

    def command(text, *flags, dtype=""):
        (tmp_path / "x.csv").write_text(text)
        status = main(["eval", "x", f"x={tmp_path}/x.csv{dtype}", "--json", *flags])
        out, err = capsys.readouterr()
        return err if status else json.loads(out)["outputs"][0]["data"]

    return command


@pytest.mark.parametrize(
    "content",
    [
        b"1.5,-2\n3,4",
        b"\xef\xbb\xbfa,b\r\n\r\n 1.5 , -2 \r\n3,4\r\n\r\n",
        b'"1.5","-2"\r"3","4"\r',
        b"Weights; as of today\n\nleft;right\n1,5;-2\n3;4\n",
        b"sep=|\na|b|\n1.5|-2|\n3|4|\n",
        b",Sales,,\n,,,\n,a,b,\n,1.5,-2,\n,3,4,\n",
        b"#left,right\n1.5,-2\n# a note\n3,4\n# the end",
        "1.5\t\u22122\n3\t4\n".encode("utf-16"),
        b"# from savetxt\n1.500e+00 -2.000e+00\n3.000e+00  4.000e+00\n",
        "größe,höhe\n1.5,-2\n3,4\n".encode("cp1252"),
        "größe,höhe\n1.5,\u22122\n3,4\n".encode(),
        "重さ,高さ\n1.5,-2\n3,4\n".encode("shift_jis"),
        "вес,рост\n1.5,-2\n3,4\n".encode("utf-16-le"),
        b"1.5,-2\r\n3,4\r\n\x1a",
    ],
)
def test_csv_as_people_save_it(content):
    assert read(content) == [[1.5, -2], [3, 4]]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"1,234;2\n3;4", "the decimal mark in '1,234'"),
        (b"1;2\n#NV;4\n5;6", "line 2, column 1: '#NV'"),
        (b"#Div/0!,#Error\n1,2", "line 1, column 1: '#Div/0!'"),
        (b"-nan(ind)\n1\n2", "line 1, column 1"),
        ("\u221e,-\u221e\n1,2".encode(), "line 1, column 1"),
        (b"#N/D\n1\n2", "line 1, column 1: '#N/D'"),
        ("a;b\n#\u041d/\u0414;1\n1;2".encode(), "line 2, column 1"),
        (b"1,2\n#3,4\n5,6", "line 2, column 1"),
        (b"a,b\n1,2\n,\n", "line 3, column 1: the cell is empty"),
        (b"a\tb\n1\t2\n\t\n", "line 3, column 1: the cell is empty"),
        (b'a\n1\n""\n', "line 3, column 1: the cell is empty"),
        (b"a,b,c\n1,2,\n3,4,", "line 2, column 3: the cell is empty"),
        (b"a,b,c\n,1,2\n,3,4", "line 2, column 1: the cell is empty"),
        (b"1,2,\n3,4,", "line 1, column 3: the cell is empty"),
        (b"a,b,c\n1,2\n3,4", "line 2 has 2 values, but line 1 has 3"),
        (b"1.0D+00,2.0D+00\n3,4", "line 1, column 1: '1.0D.00' is not a plain number"),
        (b"5kg,6kg\n3,4", "line 1, column 1"),
        (b'"a" "b"\n"1" 1.5 2\n"2" 3 4', "may be an index or row names"),
        (b'"x"\n"1" 1.5\n"2" 3', "may be an index or row names"),
        (b",,a,b\n0,0,1,2", "may be an index"),
        (b"a,b\n0,0,1,2\n0,1,3,4", "may be an index"),
        (b"a,b\n1,2\nc,d\n3,4", "line 3, column 1"),
        (b"1,5;2\n1.234;4", "line 2, column 1: .* digits in groups"),
        (b"1,2\n,4", "line 2, column 1: the cell is empty"),
        (b"1,2\n3,4,5", "line 2 has 3 values"),
        (b"1,2\n3,$4", "line 2, column 2"),
        (b"$1,$2\n3,4", "line 1, column 1"),
        (b",a,b\n0,1,2\n1,3,4", "may be an index"),
        (b"1,2\n#DIV/0!,4", "line 2, column 1"),
        (b"1,north\n3,south", "line 1, column 2"),
        (b"a\n1\n\n3\n", "line 3, column 1: the cell is empty"),
        (b"1,2\n,\n3,4", "line 2, column 1: the cell is empty"),
        (b"#N/A,#N/A\n3,4", "line 1, column 1"),
        (b"a,b\n", "no numbers"),
        ("a\n\uff11\n2".encode(), "line 2, column 1"),
        (b"NA,NA\n1,2", "line 1 has no values, .* missing value"),
        (b"NA\n1.5\n3.5", "line 1 has no values, .* missing value"),
        (b"a,b\nNULL,-\n1,2", "line 2 has no values, .* missing value"),
        ("a,b\n\u2013,\u2013\n1,2".encode("cp1252"), "line 2 has no values, .* missing value"),
        (b"a,b\n,\n1,2", "line 2 has no values, .* missing value"),
        (b"a\n-\n1\n2", "line 2 has no values, .* missing value"),
        (b"-,-\n1,2", "line 1 has no values, .* missing value"),
        (b"1,2\nNA,4", "line 2, column 1: .* missing value"),
        (b"9007199254740993,1.5", "line 1, column 1: float64.* cannot hold"),
        (b"nan\n" + b"1" * 50, "line 2, column 1: float64.* cannot hold"),
        (b"1,1e-400", "line 1, column 2: float64.* cannot hold"),
    ],
)
def test_csv_that_could_mean_two_things(content, said):
    with pytest.raises(errors.InvalidTensor, match=said):
        read(content)


@pytest.mark.parametrize(
    ("lines", "readings"),
    [
        (
            "n / 1,234 / 12,500",
            {"--delimiter ','": [[1, 234], [12, 500]], "--decimal .": [1234, 12500], "--decimal ,": [1.234, 12.5]},
        ),
        ("wert / 1,5 / 2,25", {"--delimiter ','": [[1, 5], [2, 25]], "--decimal ,": [1.5, 2.25]}),
        ("1,5 / 2,05", {"--delimiter ','": [[1, 5], [2, 5]], "--decimal ,": [1.5, 2.05]}),
        ("1,5 / -0,25", {"--decimal ,": [1.5, -0.25]}),
        ("1,000.5 / 2,250.5", {"--decimal .": [1000.5, 2250.5]}),
        ("wert / 1,5 / -2", {"--decimal ,": [1.5, -2]}),
        ("v / 1 234 / 5 678", {"--delimiter ' '": [[1, 234], [5, 678]], "--decimal .": [1234, 5678]}),
        ("Sales /  / net sum / 1,234.5 / 2,000,000", {"--decimal .": [1234.5, 2e6]}),
        ("preis / 1.234,5 / 7,25", {"--decimal ,": [1234.5, 7.25]}),
        ("preis / 1 234,5 / 7,25", {"--decimal ,": [1234.5, 7.25]}),
        ("1,234;2 / 3;4", {"--decimal .": [[1234, 2], [3, 4]], "--decimal ,": [[1.234, 2], [3, 4]]}),
        ("1,5;2 / 1.234;4", {"--decimal ,": [[1.5, 2], [1234, 4]]}),
        ("1;3.000 / 2;12.500", {"--decimal .": [[1, 3], [2, 12.5]], "--decimal ,": [[1, 3000], [2, 12500]]}),
        ("2.000\t61.234", {"--decimal .": [2, 61.234], "--decimal ,": [2000, 61234]}),
        ("n / 2.000 / 7", {"--decimal .": [2, 7], "--decimal ,": [2000, 7]}),
        ("0,1 / 2,3", {"--header": [[2, 3]], "--no-header": [[0, 1], [2, 3]]}),
        ("2021,2022 / 5,7", {"--header": [[5, 7]], "--no-header": [[2021, 2022], [5, 7]]}),
        ("2021 / 5 / 7", {"--header": [5, 7], "--no-header": [2021, 5, 7]}),
        ("left,right / -,- / 1,2 / 3,4", {"--skip-rows 2": [[1, 2], [3, 4]]}),
        ("id  n / --  - / 1  2 / 3  4", {"--skip-rows 2": [[1, 2], [3, 4]]}),
        ("a,b / low,high / 1,2", {"--skip-rows 1": [[1, 2]]}),
        ("a /  / 1 / 2", {"--skip-rows 2": [1, 2]}),
        ('"1,234.5",2', {"--decimal .": [1234.5, 2]}),
        ("0,1 / 1.5,2.5", {"--header": [[1.5, 2.5]], "--no-header": [[0, 1], [1.5, 2.5]]}),
        ("0,1 / 1,2.5 / 3,4.5", {"--header": [[1, 2.5], [3, 4.5]]}),
        ("0 / 1.5 / 3.5", {"--header": [1.5, 3.5], "--no-header": [0, 1.5, 3.5]}),
        ('"2023","2024" / 1,2', {"--header": [[1, 2]], "--no-header": [[2023, 2024], [1, 2]]}),
        ("Sales / 2023;2024 / 1,5;2,5", {"--header": [[1.5, 2.5]], "--no-header": [[2023, 2024], [1.5, 2.5]]}),
        ("base,2024 / 1,2", {"--header": [[1, 2]]}),
        ("a,b / NA,- / 1,2 / 3,4", {"--skip-rows 2": [[1, 2], [3, 4]]}),
        ('Report / "" / 1.5 / 2', {"--skip-rows 2": [1.5, 2]}),
        ('"" / 1.5 / 2', {"--skip-rows 1": [1.5, 2]}),
    ],
)
def test_csv_in_doubt_names_the_flags_that_settle_it(evaluate, lines, readings):
    message = evaluate(text := lines.replace(" / ", "\n"))
    for flags, values in readings.items():
        assert flags in message
        assert evaluate(text, *shlex.split(flags)) == values


@pytest.mark.parametrize(
    ("lines", "stated", "values"),
    [
        ("01,05 / 02,25", {}, [[1, 5], [2, 25]]),
        ("1,05,3 / 2,25,4", {}, [[1, 5, 3], [2, 25, 4]]),
        ("1,5 / 2,25", {}, [[1, 5], [2, 25]]),
        ("1,5 / 2,25", {"decimal": ","}, [1.5, 2.25]),
        ("1;3.000 / 2;0.500", {}, [[1, 3], [2, 0.5]]),
        ("1.250,3.000", {}, [1.25, 3]),
        ("a,b / 1,2", {}, [[1, 2]]),
        ("a / 1", {}, [1]),
        ("0 / 1 / 1", {}, [0, 1, 1]),
        ("2021,2022 / 1999,2000", {}, [[2021, 2022], [1999, 2000]]),
        ("Sales / 10.5,20 / 1,2", {"header": True}, [[1, 2]]),
        ("0 / 0.5 / 1", {}, [0, 0.5, 1]),
        ("1,2 / 3.5,4.5", {}, [[1, 2], [3.5, 4.5]]),
        ("Weights / 1.5,2.5", {}, [1.5, 2.5]),
        ("Weights /  / 1,2", {}, [1, 2]),
        ("Weights / 1,2,3", {}, [1, 2, 3]),
        ("NA,EU / 1,2", {}, [[1, 2]]),
        ("NA / 1 / 2", {"header": True}, [1, 2]),
        ("a,b / 1,2", {"header": True}, [[1, 2]]),
        ('"1,5","2,5" / 3,4', {}, [[1.5, 2.5], [3, 4]]),
        ("1:2", {"delimiter": ":"}, [1, 2]),
        ("9007199254740993,1", {}, [2**53 + 1, 1]),
        ("9007199254740994,1.5,0e5", {}, [2**53 + 2, 1.5, 0]),
    ],
)
def test_csv_that_is_not_in_doubt(lines, stated, values):
    assert read(lines.replace(" / ", "\n").encode(), **stated) == values


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_very_short_csv(encoding):
    assert read("7\n".encode(encoding)) == [7]


@pytest.mark.parametrize(
    "content", ["a;b\n1\xa0234,5;2\n".encode("cp1252"), "1;2\n# конец".encode("utf-16-le")], ids=["value", "file"]
)
def test_an_encoding_that_is_in_the_way_is_named(content):
    with pytest.raises(errors.InvalidTensor, match="as UTF-8"):
        read(content, decimal=",")


def test_a_named_dtype_lets_a_csv_value_be_rounded(evaluate):
    assert ":float64" in evaluate("9007199254740993,2.0")
    for dtype, first in [(":float64", 2**53), (":int64", 2**53 + 1)]:
        assert evaluate("9007199254740993,2.0", dtype=dtype) == [first, 2]


def test_an_index_is_not_data_under_numbered_columns_either():
    with pytest.raises(errors.InvalidTensor, match="may be an index"):
        read(b",0,1\n0,1.5,2\n1,3,4", header=True)


@pytest.mark.parametrize(
    "values", [[1.125, -2.375], [1.125, float("inf"), 1e-05], [[1.125, 2.375]] * 2, [0.125, 1.125]]
)
def test_what_is_written_reads_back(tmp_path, values):
    assert main(["eval", "x", f"x={json.dumps(values)}", "-o", str(path := tmp_path / "x.csv")]) == 0
    assert read(path.read_bytes()) == values
