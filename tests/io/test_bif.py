"""Bayesian networks, and the names that they bring."""

import gzip
import json
import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import mfjax as mf
from mfjax import plot
from mfjax.cli.app import app

EXAMPLE = Path(__file__).parents[2] / "examples" / "sprinkler.bif"
TEXT, MODEL = EXAMPLE.read_text(), mf.load(EXAMPLE)
WET = np.array([[0, 0.7, 0.98], [0.9, 0.96, 0.99]])
JOINT = np.einsum(
    "ks,kr,srg->ksrg",
    [[0.25, 0.25], [0.45, 0.05]],
    [[0.8, 0.2, 0], [0.2, 0.5, 0.3]],
    np.dstack([1 - WET, WET]),
)
RAIN = JOINT[..., 1].sum(axis=(0, 1)) / JOINT[..., 1].sum()
ROWS = "(clear) 0.8, 0.2, 0.0;\n  (cloudy) 0.2, 0.5, 0.3;"


def loaded(tmp_path, text, name="n.bif"):
    data = text.encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return mf.load(tmp_path / name)


def test_a_query_by_name():
    result = mf.infer(MODEL, evidence={"Grass": "wet"})
    assert result["Rain"] == pytest.approx(
        dict(zip(["dry", "drizzle", "downpour"], RAIN)), abs=1e-6
    )
    assert_allclose(result.log_z, np.log(JOINT[..., 1].sum()), atol=1e-6)
    assert_allclose(result.to_frame().loc["Rain", "probability"], RAIN, atol=1e-6)
    best = mf.mode(MODEL, evidence={"grass": " WET"})
    places = np.unravel_index(JOINT[..., 1].argmax(), JOINT.shape[:3])
    expected = [labels[place] for labels, place in zip(MODEL.labels, (*places, 1))]
    assert [best[name] for name in MODEL.names] == best.to_frame().iloc[0].tolist() == expected


def test_a_frame_is_a_batch():
    cases = [{"Grass": "wet"}, {"Sky": "cloudy"}, {}]
    frame = pd.DataFrame(cases)
    for evidence in (
        frame,
        frame.astype("category"),
        frame.convert_dtypes(),
        cases,
        frame.to_dict("list"),
    ):
        found = mf.infer(MODEL, evidence=evidence).to_frame()["Rain"]
        assert_allclose(found, [RAIN, [0.2, 0.5, 0.3], [0.5, 0.35, 0.15]], atol=1e-6)
    assert mf.infer(MODEL, evidence=frame.iloc[0])["Rain"]["dry"] == pytest.approx(RAIN[0])


@pytest.mark.parametrize(
    ("labels", "cell", "state"),
    [
        (("yes", "no"), True, 0),
        (("TRUE", "FALSE"), False, 1),
        (("no", "yes"), 1, 1),
        (("1", "2"), 1.0, 0),
        (("low", "high"), 1, 1),
        (("NA", "EU"), "NA", 0),
        (("None", "some"), None, np.nan),
        (("a", "A"), "A", 1),
        (("yes", "no"), 1, "has no state 1"),
        (("1", "2"), 0, "has no state 0"),
        (("low", "high"), True, "has no state True"),
        (("low", "high"), "hihg", "Did you mean 'high'"),
    ],
)
def test_what_a_cell_means(labels, cell, state):
    naming = mf.FactorGraph([2], [], names=["x"], labels=[labels]).naming
    if isinstance(state, str):
        with pytest.raises(ValueError, match=state):
            naming.evidence({"x": cell}, [2])
    else:
        assert_array_equal(naming.evidence({"x": cell}, [2]), [state])


def test_spins_go_by_name_or_by_number():
    model = mf.Ising(np.zeros(2), 0.5 * (1 - np.eye(2)), names="ab")
    frame = pd.DataFrame({"b": [1], "a": [np.nan]})
    assert_allclose(mf.infer(model, evidence=frame)["a"][1], [(1 + np.tanh(0.5)) / 2], rtol=1e-6)
    assert mf.infer(model.replace(names=None), evidence={1: -1})[1] == {-1: 1, 1: 0}
    assert model.to_factor_graph().names == ("a", "b")


@pytest.mark.parametrize(
    ("evidence", "message"),
    [
        ({"Gras": "wet"}, "no variable 'Gras'. Did you mean 'Grass'"),
        ({"Grass": "wet", "GRASS": "dry"}, "given twice"),
        ({"Grass": ["wet"] * 2, "Sky": ["clear"] * 3}, "as long as the others"),
    ],
)
def test_bad_evidence(evidence, message):
    with pytest.raises(ValueError, match=message):
        mf.infer(MODEL, evidence=evidence)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffMy network, version 2\n\n" + TEXT.replace("\n", "\r\n\r\n"),
        re.sub(r"variable|type|discrete|probability|table", lambda m: m[0].upper(), TEXT),
        re.sub(r"[,|]", " ", TEXT),
        re.sub(r"\s*([(){},|;])\s*", r"\1", TEXT),
        re.sub(r"\b(Sky|Rain|clear|dry)\b", r'"\1"', TEXT),
        TEXT.replace(
            "  type", '  property "position = {1; 2}" ; /* a } */\n  property at http://x ;\n  type'
        ),
        TEXT.replace(ROWS, "table 0.8 0.2 0.2 0.5 0 0.3;"),
        TEXT.replace(ROWS, "table 0.8 0.2 0 0.2 0.5 0.3;"),
        TEXT.replace(ROWS, "default 0.2, 0.5, 0.3; (clear) 8e-1, .2, 0"),
        TEXT.replace("table 0.5, 0.5", "table 0.499, 0.499"),
        "probability" + "".join(TEXT.split("probability", 1)[::-1]),
    ],
    ids=range(11),
)
def test_files_as_people_save_them(text, tmp_path):
    jax.tree.map(assert_allclose, loaded(tmp_path, text, "N.BIF.gz"), MODEL)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[ 3 ]", "[ 4 ]", "should have 4 different states"),
        ("( Rain | Sky )", "( Rain | Skye )", "'Skye', which is not declared"),
        ("(cloudy) 0.9, 0.1;", "", "no probabilities for Sky = cloudy"),
        ("(cloudy) 0.9", "(clear) 0.9", "a row twice"),
        ("(cloudy) 0.9", "(grey) 0.9", "not states of"),
        ("0.9, 0.1", "0.9, 0.3", "a sum of 1.2"),
        ("0.9, 0.1", "0,9, 0,1", "with a point"),
        ("0.9, 0.1", "1.1, -0.1", "no probability"),
        ("( Sky ) {\n  table", "( Sky | Grass ) {\n  default", "a cycle"),
        ("0.99;\n}", "0.99;", "cut off"),
        ("probability ( Sky )", "probabilty ( Sky )", "'Sky' has no probability block"),
        (TEXT, "<BIF></BIF>", "XMLBIF"),
    ],
    ids=range(12),
)
def test_bad_files(old, new, message, tmp_path):
    with pytest.raises(ValueError, match=f"n.bif: .*{message}"):
        loaded(tmp_path, TEXT.replace(old, new))


@pytest.mark.parametrize("name", ["n.npz", "n.bif"])
def test_names_are_saved(name, tmp_path):
    labels = [["<5", "a, b"], ["x//y", "{;}"], ["é", "property x", "table"], ["0-3", "|"]]
    model = MODEL.replace(names=["variable", "two words", "(", "a/b"], labels=labels)
    mf.save(model, tmp_path / name)
    jax.tree.map(lambda *both: assert_allclose(*both, atol=1e-6), mf.load(tmp_path / name), model)


def test_only_a_network_is_saved_as_bif(tmp_path):
    with pytest.raises(ValueError, match="holds a Bayesian network"):
        mf.save(MODEL.replace(offset=1), tmp_path / "n.bif")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("e.json", '{"Grass": "wet", "Sky": null}'),
        ("e.csv", "sep=;\nRain;Sky;Grass\n;;wet\n"),
        ("e.csv", "Cases\r\n\r\n;sky;Grass\r\n0;?;WET\r\n"),
    ],
)
@pytest.mark.usefixtures("in_process_commands")
def test_the_command_takes_and_gives_names(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    line = ["infer", str(EXAMPLE), "--evidence", str(tmp_path / name), "--json"]
    answer = json.loads(CliRunner().invoke(app, line, catch_exceptions=False).stdout)
    assert (answer["names"][2], answer["labels"][2][1]) == ("Rain", "drizzle")
    assert_allclose(answer["marginals"][2], RAIN, atol=1e-12)


def test_the_plot_has_the_names():
    plot.marginals(axes := plot.Figure().subplots(), mf.infer(MODEL, evidence={"Grass": "wet"}))
    assert tuple(label.get_text() for label in axes.get_xticklabels()) == MODEL.names
    assert "downpour" in [text.get_text() for text in axes.texts]
