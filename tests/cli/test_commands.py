import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import mfjax as mf
from mfjax.cli.app import app
from mfjax.cli.session import _prune as prune
from tests import oracles
from tests.io.test_files import JOINT, UAI

EXAMPLE = Path(__file__).parents[2] / "examples" / "triangle.uai"
TRIANGLE = np.einsum("a,ab,bc,ac->abc", [1, 3], *[[[3, 2], [2, 3]]] * 2, [[4, 5], [5, 4]])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, in_process_commands):
    monkeypatch.chdir(tmp_path)
    Path("m.uai").write_text(UAI)


def mfjax(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_a_real_process_uses_float64_and_a_cache(tmp_path):
    settings = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    settings |= {
        "XDG_CACHE_HOME": str(tmp_path),
        "HOME": str(tmp_path),
    }
    command = [sys.executable, "-m", "mfjax", "infer", EXAMPLE, "--method", "exact", "--json"]
    answer = json.loads(
        subprocess.run(
            command, env=settings, cwd=EXAMPLE.parents[1], capture_output=True, check=True
        ).stdout
    )
    assert_allclose(answer["log_z"], np.log(TRIANGLE.sum()), rtol=1e-14)
    assert (answer["method"], answer["converged"]) == ("exact", True)
    assert list(tmp_path.glob("**/mfjax/*"))


def test_evidence_counts_the_files_states_and_is_read_only_when_named():
    Path("t.uai").write_text(EXAMPLE.read_text())
    Path("t.uai.evid").write_text("1 2 0")
    answer = json.loads(mfjax("infer", "t.uai", "-m", "exact", "--json").stdout)
    assert_allclose(answer["log_z"], np.log(TRIANGLE.sum()))
    answer = json.loads(
        mfjax("infer", "t.uai", "-m", "bethe", "--evidence", "t.uai.evid", "--json").stdout
    )
    assert_allclose(answer["log_z"], np.log(TRIANGLE[..., 0].sum()))
    assert answer["marginals"][2] == [1, 0]


def test_competition_answers():
    done = mfjax("infer", "m.uai", "-m", "bethe", "--pr", "m.PR", "--mar", "m.MAR")
    assert done.exit_code == 0
    assert f"{np.log(2 * JOINT.sum()):.6f}"[:-1] in done.stdout
    task, value = Path("m.PR").read_text().split()
    assert task == "PR"
    assert_allclose(float(value), np.log10(2 * JOINT.sum()))
    p = JOINT / JOINT.sum()
    expected = [3, 2, *p.sum(0), 3, *p.sum(1), 2, 0.5, 0.5]
    assert_allclose(np.array(Path("m.MAR").read_text().split()[1:], float), expected)


def test_many_samples_of_evidence():
    Path("e").write_text("2\n1 0 1\n1 0 0\n")
    answer = json.loads(mfjax("infer", "m.uai", "-m", "bethe", "--evidence", "e", "--json").stdout)
    assert_allclose(answer["log_z"], np.log(2 * JOINT.sum(0)[::-1]))
    assert [len(row) for row in answer["marginals"][1]] == [2, 3, 2]


def test_not_converged_exits_with_1_and_writes_nothing():
    done = mfjax("infer", EXAMPLE, "-m", "tap", "--max-steps", 1, "--json", "--pr", "m.PR")
    assert done.exit_code == 1
    assert json.loads(done.stdout)["converged"] is False
    assert "--max-steps" in done.stderr
    assert not Path("m.PR").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["m.uai", "-m", "tapp"], "Choose from naive, tap"),
        (["missing\x1b.uai", "-m", "tap"], r"missing\x1b.uai: No such file"),
        (["m.uai", "-m", "plefka3"], "stops at order 2"),
        (["m.uai", "-m", "bethe", "--evidence", "e"], "evidence contradicts the model"),
        (["m.uai", "-m", "naive", "--evidence", "e"], "evidence contradicts the model"),
        (["m.uai", "-m", "bethe", "--mar", "m.uai"], "overwritten"),
        (["m.uai", "-m", "bethe", "--mar", "no/folder"], "no/folder: its folder does not exist"),
    ],
)
def test_bad_input_exits_with_2(arguments, message):
    Path("e").write_text("2 0 0 1 2")
    done = mfjax("infer", *arguments)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr


def test_compare(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    done = mfjax("compare", EXAMPLE, "--plot", "p.png")
    assert done.exit_code == 0
    assert all(word in done.stdout for word in ("adaptive-tap", "marginal error", "interval"))
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    answer = json.loads(mfjax("compare", EXAMPLE, "--json").stdout)
    low, high = answer["log_z_interval"]
    assert low < np.log(TRIANGLE.sum()) < high
    errors = {row["method"]: row["marginal_error"] for row in answer["methods"]}
    assert errors["exact"] == 0 < errors["tap"] < errors["naive"]


def test_help_does_not_import_jax():
    program = "import sys, mfjax.cli.app; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=EXAMPLE.parents[1]).returncode == 0


def test_fit_keeps_the_names_and_shows_them_as_text():
    rows = ["1,1,0,x"] * 4 + ["1,0,0,x", "0,1,0,x"] + ["0,0,0,x"] * 4
    Path("d.csv").write_text("\n".join(["[red]a,b\x1b[2J,never,note", *rows]))
    done = mfjax("fit", "d.csv", "-o", "m.npz", "--drop", "note", "--penalty", 0)
    assert done.exit_code == 0
    assert r"+0.6931  [red]a ~ b\x1b[2J" in done.stdout
    answer = json.loads(mfjax("fit", "d.csv", "-o", "m.npz", "--columns", "1,2,3", "--json").stdout)
    assert (answer["rows"], answer["constant"], answer["stages"]) == (10, ["never"], ["exact"])
    assert "[red]a " in mfjax("infer", "m.npz", "-m", "exact").stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [("1,0\n", "d.csv: The data has a single row"), ("1,0\n0,3\n", "line 2, column 2")],
)
def test_a_failed_fit_leaves_the_old_model(text, message):
    Path("d.csv").write_text(text)
    Path("m.npz").write_text("old")
    done = mfjax("fit", "d.csv", "-o", "m.npz")
    assert done.exit_code == 2
    assert message in done.stderr
    assert Path("m.npz").read_text() == "old"


def test_no_method_is_needed_and_the_error_is_estimated():
    answer = json.loads(mfjax("infer", EXAMPLE, "--json", "--plot", "p.svg").stdout)
    assert (answer["method"], answer["estimated_error"]) == ("exact", 0)
    assert Path("p.svg").stat().st_size
    answer = json.loads(mfjax("infer", EXAMPLE, "-m", "tap", "--clamp", 1, "--json").stdout)
    truth = [np.einsum(TRIANGLE, range(3), [axis]) / TRIANGLE.sum() for axis in range(3)]
    assert answer["method"] == "tap+clamp1"
    assert_allclose(
        answer["estimated_error"], np.abs(np.subtract(answer["marginals"], truth)).mean()
    )


def test_a_batch_is_streamed(monkeypatch):
    monkeypatch.setattr("mfjax.cli.inference.PIECE_BYTES", 1000)
    h, w = oracles.glass(4, 0.5, (23,))
    mf.save(mf.Ising(h, w[0]), "batch.npz")
    answer = json.loads(mfjax("infer", "batch.npz", "--json").stdout)
    assert_allclose(answer["log_z"], [oracles.ising(row, w[0]).log_z for row in h])


def test_contacts():
    rows = np.random.default_rng(0).integers(4, size=(300, 12))
    rows[:, 9] = 3 - rows[:, 1]
    records = ["".join(row) for row in np.array(list("ACGT"))[rows]]
    Path("a.fa").write_text("".join(f">=s{k}/21-32\n{row}\n" for k, row in enumerate(records)))
    options = "--model", "m.npz", "--mutations", "e.csv", "--plot", "p.png"
    done = mfjax("contacts", "a.fa", "-o", "s.csv", *options)
    assert "RNA: 300 sequences × 12 columns" in done.stdout
    header, best, *others = (line.split(",") for line in Path("s.csv").read_text().splitlines())
    assert (header[:3], best[:2], best[3:]) == (["i", "j", "score"], ["2", "10"], ["22", "30"])
    assert len(others) == 65
    again = mfjax("contacts", "a.fa", "--stage", "pseudolikelihood")
    assert again.stdout == Path("s.csv").read_text()
    assert "by mean-field" in mfjax("contacts", "a.fa").stderr
    effects = np.loadtxt("e.csv", delimiter=",", skiprows=1, usecols=(0, 4))
    assert len(effects) == 36 and effects[effects[:, 1].argmin(), 0] in (2, 10)
    assert mf.load("m.npz").labels[0] == tuple("-ACGU")
    _, residue, old, new, effect = Path("e.csv").read_text().splitlines()[1].split(",")
    named = mfjax("contacts", "a.fa", "--mutant", old + residue + new).stdout
    assert named == f"mutant,effect\n{old}{residue}{new},{effect}\n"
    mfjax("contacts", "a.fa", "--samples", "new.fa", "--count", 40, "--stage", "pseudolikelihood")
    drawn = mf.load_alignment("new.fa").states
    assert drawn.shape == (40, 12) and np.mean(drawn[:, 1] + drawn[:, 9] == 5) > 0.6


def test_edges_keep_their_names_as_text():
    rows = np.random.default_rng(0).random((400, 3)) < [0.5, 0.2, 0.5]
    rows[:, 1] ^= rows[:, 0]
    np.savetxt("d.csv", rows, "%d", ",", header='=1+1,"b, too",c', comments="")
    done = mfjax(
        "fit", "d.csv", "--sparse", "--edges", "e.csv", "--coding", "0/1", "--plot", "p.png"
    )
    assert "1 of 3 pairs" in done.stdout
    header, (source, target, *numbers) = csv.reader(Path("e.csv").read_text().splitlines())
    assert (header, source, target) == (["source", "target", "weight", "error"], "'=1+1", "b, too")
    cells = np.bincount(rows[:, :2] @ [2, 1])  # whose log-odds ratio has Woolf's error
    expected = np.log(cells) @ [1, -1, -1, 1], np.sum(1 / cells) ** 0.5
    assert_allclose(np.array(numbers, float), expected, rtol=0.005)


def test_no_file_is_written_if_one_cannot_be():
    Path("a.fa").write_text("ACGU\nAGCU\n")
    done = mfjax("contacts", "a.fa", "-o", "s.csv", "--plot", "no/p.png")
    assert done.exit_code == 2
    assert not Path("s.csv").exists()


def test_fit_takes_the_options_that_its_errors_name_and_says_what_it_read():
    Path("d.csv").write_text("0;1\n" + "1;1\n0;0\n1;-99\n0;1\n1;0\n" * 4)
    assert "--header" in mfjax("fit", "d.csv", "-o", "m.npz").stderr
    assert "--missing=-99" in mfjax("fit", "d.csv", "-o", "m.npz", "--header").stderr
    options = "--header", "--missing", "-99", "--separator", ";", "--stage", "mean-field"
    done = mfjax("fit", "d.csv", "-o", "m.npz", *options)
    assert "separator semicolon; header on line 1; binary" in done.stdout
    assert "20 rows of 2 columns, 4 values missing" in done.stdout


def test_a_file_of_the_wrong_kind_names_its_command():
    assert "mfjax infer" in mfjax("contacts", "m.uai").stderr
    assert "mfjax contacts" in mfjax("fit", EXAMPLE.with_name("family.fasta"), "-o", "m.npz").stderr


def test_the_cache_keeps_the_programs_used_last(tmp_path, monkeypatch):
    monkeypatch.setattr("mfjax.cli.session.CACHE_BYTES", 25)
    for age in range(4):
        Path(f"{age}-cache").write_text("ten bytes.")
        os.utime(f"{age}-cache", (1000 - age, 1000 - age))
    prune(str(tmp_path))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0-cache", "1-cache", "m.uai"]


def test_mode_prints_and_writes_the_best_state():
    Path("e").write_text("2\n1 2 0\n1 0 0")
    answer = json.loads(mfjax("mode", EXAMPLE, "--evidence", "e", "--json", "--map", "a").stdout)
    highest = np.log([TRIANGLE[..., 0].max(), TRIANGLE[0].max()])
    assert_allclose([answer["log_weight"], answer["bound"]], [highest] * 2)
    rows = np.loadtxt("a", int, skiprows=2)
    assert Path("a").read_text().startswith("MAP\n2\n3 ")
    assert_allclose(np.log(TRIANGLE[tuple(rows[:, 1:].T)]), highest)
    assert (np.maximum(answer["state"], 0) == rows[:, 1:]).all()
    assert "(proven best)" in mfjax("mode", EXAMPLE, "--evidence", "e").stdout
    assert mfjax("mode", EXAMPLE, "-m", "tap", "--sweeps", 100).exit_code == 2
