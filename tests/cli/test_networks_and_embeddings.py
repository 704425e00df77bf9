import io
import json
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss
from support.processes import run_python

from fieldwise import load
from fieldwise.cli import main
from fieldwise.files import scoring

TRAIN = "train clicks.csv -t click -o n.fm --n-factors 3 --random-state 0 --n-jobs 1 --max-iter 2"


def test_embed_writes_each_rows_embeddings(run, trained, monkeypatch):
    monkeypatch.setattr(scoring, "_CHUNK_FLOATS", 1000)
    assert run("embed m.fm clicks.csv --keep user -o e.parquet").status == 0
    model, written = load("m.fm"), pd.read_parquet("e.parquet")
    assert list(written.columns) == ["user", *model.get_feature_names_out()]
    assert_array_equal(written.iloc[:, 1:], model.transform("clicks.csv"))
    assert_array_equal(written["user"], pd.read_csv("clicks.csv")["user"])
    assert run("embed m.fm clicks.csv --no-linear").out.startswith("user__v0,user__v1,")


def test_embed_writes_a_fields_vectors(run, trained):
    written = pd.read_csv(io.StringIO(run("embed m.fm --field city").out), index_col="id")
    expected = load("m.fm").embeddings("city")
    assert (list(written.index), list(written)) == (list(expected.index), list(expected))
    assert_allclose(written, expected, rtol=1e-6)


def test_embed_takes_a_file_without_rows_and_names_a_bad_cell(run, trained):
    Path("rows.csv").write_text("user,item,city,price\n")
    assert run("embed m.fm rows.csv").out.count("\n") == 1
    Path("rows.csv").write_text("user,item,city,price\nu1,1,x,5\nu1,1,x,lots\n")
    outcome = run("embed m.fm rows.csv -o e.csv")
    assert "line 3" in outcome.err and not Path("e.csv").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("embed m.fm", "either files of rows to embed, or --field"),
        ("embed m.fm clicks.csv --field city", "either files"),
        ("train clicks.csv -t click -o n.fm --model fnnn", "'fnn', 'deepfm', not 'fnnn'"),
        ("embed m.fm --field town", "no field 'town'"),
        ("embed m.fm --field city -o m.fm", "it is an input"),
        ("train clicks.csv -t click -o n.fm --dropout 0.1", "it needs --model fnn"),
        ("train clicks.csv -t click -o n.fm --model fnn", "--solver does not apply"),
    ],
)
def test_misuse_is_explained(run, trained, command, message):
    outcome = run(command)
    assert outcome.status == 1 and message in outcome.err


@pytest.mark.parametrize("kind", ["fnn", "deepfm"])
def test_a_network_is_trained_used_and_inspected(run, capfd, kind):
    options = f"--model {kind} --hidden-layers 8,4 --freeze-embeddings --class-weight 1=2"
    assert main(f"{TRAIN} {options}".split()) == 0
    assert f"{kind}, layers of 16, 8, 4, 1" in capfd.readouterr().out
    rows = pd.read_csv("clicks.csv")
    probabilities = load("n.fm").predict_proba(rows)[:, 1]
    assert_allclose(
        pd.read_csv(io.StringIO(run("predict n.fm clicks.csv").out)).iloc[:, 0], probabilities
    )
    metrics = json.loads(run("evaluate n.fm clicks.csv --json").out)
    assert metrics["log_loss"] == pytest.approx(log_loss(rows["click"], probabilities))
    description = json.loads(run("inspect n.fm --json").out)
    assert (description["model"], description["settings"]["hidden_layers"]) == (kind, [8, 4])
    assert run("embed n.fm clicks.csv").out.count("\n") == 601
    for command in (
        "explain n.fm clicks.csv",
        "export n.fm -o n.onnx",
        "train clicks.csv -o o.fm --continue-from n.fm",
    ):
        outcome = run(command)
        assert outcome.status == 1 and "network" in outcome.err


def test_numbers_get_a_regressor(run):
    assert main(f"{TRAIN} --model deepfm".replace("-t click", "-t price").split()) == 0
    assert type(load("n.fm")).__name__ == "DeepFMRegressor"


def test_without_the_extras_a_network_predicts_and_training_says_what_to_install(run):
    assert main(f"{TRAIN} --model fnn".split()) == 0
    code = f"""
        import sys

        class Absent:
            def find_spec(self, name, path, target=None):
                if name in ("torch", "keras"):
                    raise ModuleNotFoundError(f"No module named {{name!r}}")

        sys.meta_path.insert(0, Absent())
        import fieldwise, fieldwise.cli

        print(fieldwise.load("n.fm").predict_proba("clicks.csv").shape)
        print(fieldwise.cli.main("{TRAIN} --model fnn".split()))
        try:
            import fieldwise.keras
        except ImportError as error:
            print(error)
    """
    process = run_python(code)
    assert process.stdout.startswith("(600, 2)\n1\n")
    assert "pip install 'fieldwise[keras]'" in process.stdout
    assert "pip install 'fieldwise[torch]'" in process.stderr


def test_a_network_starts_from_a_saved_fm(run, trained):
    command = "train clicks.csv -t click -o n.fm --model fnn --fm m.fm --freeze-embeddings"
    assert main(f"{command} --max-iter 1".split()) == 0
    assert_array_equal(load("n.fm").transform("clicks.csv"), load("m.fm").transform("clicks.csv"))
    assert main(f"{command} --task regression".split()) == 1


def test_a_network_refuses_a_history(run, capfd):
    assert main(f"{TRAIN} --model fnn --user-history user,item".split()) == 1
    assert "--user-history does not apply to --model fnn" in capfd.readouterr().err
