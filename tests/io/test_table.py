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
        ("1,2\n0,1\n1,0\n", "line 1, column 2 holds '2'"),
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
