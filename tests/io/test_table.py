import gzip

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mfjax as mf

CLEAN = "cough,high fever,n\n1,0,1\n0,,1\n1,1,0\n"
SPINS = [[1, -1, 1], [-1, np.nan, 1], [1, 1, -1]]


def read(tmp_path, text, **choices):
    (tmp_path / "d.csv").write_bytes(text.encode())
    return mf.load_table(tmp_path / "d.csv", **choices)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n").replace(",", ";"),
        CLEAN.replace(",", "\t").replace("\n", "\n\n"),
        "Survey of 2020\n\n" + CLEAN + ",,\n",
        "Survey,,\n,,\n" + CLEAN.replace(",,", ", ? ,"),
        CLEAN.replace("0", "-1.0"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace(",,", ",.,"),
        CLEAN.replace("1", "2").replace("0", "1"),
        CLEAN.replace(",", ";").replace("0", "0,0").replace("1", "1,0"),
        "Survey\ncough,high fever,n\n1,0,1\n\ufeffSurvey\nCough,high fever,n\n0,,1\n1,1,0\n",
        "cough,high fever,n\n1,0,1\nn,cough,high fever\n1,0,\n# checked\n0,1,1\n",
        '"cough" "high fever" "n"\n"1" 1 0 1\n"2" 0 NA 1\n"3" 1 1 0\n',
        CLEAN.replace("1", "TRUE").replace("0", "false").replace(",,", ",NA,"),
        CLEAN.replace("1", '"y"').replace("0", "n"),
        ",cough,high fever,n\n0,1,0,1\n1,0,,1\n2,1,1,0\n",
        'cough "high fever" n\n1  0 1 \n0 ? 1\n1 1 0',
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    table = read(tmp_path, text)
    assert table.names == ("cough", "high fever", "n")
    assert_array_equal(table.values, SPINS)


def test_no_row_is_lost_without_a_header(tmp_path):
    table = read(tmp_path, "left,y,n,y\nright,n,?,y\nleft,y,y,n\n", drop=["1"])
    assert table.names == ("2", "3", "4")
    assert_array_equal(table.values, SPINS)
    assert read(tmp_path, "0,1,2\n1,0,1\n").names == ("0", "1", "2")


def test_arrays_gzip_and_chosen_columns(tmp_path):
    with gzip.open(tmp_path / "d.npy.gz", "wb") as file:
        np.save(file, SPINS)
    assert_array_equal(mf.load_table(tmp_path / "d.npy.gz").values, SPINS)
    (tmp_path / "d.tsv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    assert mf.load_table(tmp_path / "d.tsv.gz", columns=["3", "COUGH"]).names == ("n", "cough")
    with pytest.raises(ValueError, match="no column 'rash'"):
        mf.load_table(tmp_path / "d.tsv.gz", drop=["rash"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "\n1,2,0\n", r"line 6, column 2 \('high fever'\) holds '2'"),
        ("2,1\n0,1\n1,0\n", "line 1, column 1 holds '2'"),
        ("0,1\n1,1\n0,0\n1,0\n", "line 1 could be.*--header.*--no-header"),
        ("0,1,2\n2,2,0\n1,0,2\n0,1,1\n", "line 1 could be.*header=True"),
        ("a,b\n" + "1,0\n0,-99\n" * 9, "line 3, column 2.*--missing=-99"),
        ("a,b\n" + "1,0\n0,x\n" * 9, "--missing=x"),
        ("a,b\n" + "1,3\n2,99\n3,4\n5,2\n" * 9, "--missing=99"),
        (
            "id,a,b\n" + "".join(f"{k},{k % 5},{k % 3}\n" for k in range(50)),
            "identifiers.*--drop=1",
        ),
        ("a;b,c\ne;f,g\n", "semicolon or comma.*--separator"),
        (">one\nACDE\n>two\nACDF\n", "an alignment.*mfjax contacts"),
        ("1,maybe,0\n0,1,1\n1,0,1\n", "line 1, column 2 holds 'maybe'"),
        (CLEAN + "1,0\n", "line 5 has 2 cells, but most have 3"),
        ("1,0\n0,1,1\n1,0,1\n", "line 1 has 2 cells"),
        ("\n\n", "empty"),
        ("a,b\n", "header but is empty"),
    ],
)
def test_bad_tables_name_the_place(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("101\n0?1\n110\n", {}),
        ("1,0;0,0;1,0\n0,0;;1,0\n1,0;1,0;0,0\n", {}),
        ("1:0:1\n0:-99:1\n1:1:0\n", {"separator": ":", "missing": -99}),
        ("1,1,1\n1,0,1\n0,X,1\n1,1,0\n", {"header": True, "missing": ["x"]}),
    ],
)
def test_tables_without_names(tmp_path, text, options):
    assert_array_equal(read(tmp_path, text, **options).values, SPINS)


def test_a_header_of_numbers_above_two_columns(tmp_path):
    assert len(read(tmp_path, "0,1\n1.0,0.0\n0.0,0.0\n").values) == 2
    assert len(read(tmp_path, ",0,1\n0,1,0\n1,0,0\n").values.T) == 2
    assert len(read(tmp_path, "0,1\n1,0\n0,0\n", header=False).values) == 3


def test_commas_inside_cells_between_semicolons(tmp_path):
    table = read(tmp_path, "No, never;Yes, often\nYes, often;No, never\n" * 3)
    assert table.labels == (("No, never", "Yes, often"),) * 2
    assert table.reading[:2] == ("separator semicolon", "no header")


@pytest.mark.parametrize("words", [("né", "nè", "no"), ("x²", "x2", "x"), ("aa", "Aa", "AA")])
def test_different_values_stay_different(tmp_path, words):
    text = "p,q\n" + "".join(f"{a},{b}\n" for a in words for b in words)
    (tmp_path / "d.csv").write_bytes(text.encode("cp1252"))
    assert len(np.unique(mf.load_table(tmp_path / "d.csv").values, axis=0)) == 9


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: "Survey\n\n" + text.replace(",", "\t").replace("1\n", "1\n\n"),
        lambda text: text.replace(",", "  ").replace("0", "-1.0"),
        lambda text: text.replace(",", "; ").replace("\n", ";\n"),
        lambda text: text[:-2] + "yes\n# checked\n",
    ],
)
def test_long_tables_are_read_like_short_ones(tmp_path, change):
    rows = np.append(np.random.default_rng(0).integers(2, size=(3000, 3)), [[0, 0, 1]], axis=0)
    text = "p,q,r\n" + "".join(f"{p},{q},{r}\n" for p, q, r in rows)
    table = read(tmp_path, change(text))
    assert table.names == ("p", "q", "r")
    assert_array_equal(table.values, 2 * rows - 1)


def test_the_end_of_a_long_table_is_checked_too(tmp_path):
    text = "p,q\n\n" + "1,0\n0,1\n\n" * 1000
    assert read(tmp_path, text + "q,p\n1,0\n").values[-1].tolist() == [-1, 1]
    assert np.isnan(read(tmp_path, text + "1,-99\n", missing=-99).values[-1, 1])
    for end, message in ("1,7", "3003, column 2"), ("1,700", "3003, c"), ("1,0,1", "3003 has 3"):
        with pytest.raises(ValueError, match=f"line {message}"):
            read(tmp_path, text + end)
