"""A command that fails says why in one line, and leaves every file as it was."""

from pathlib import Path

import pytest

from fieldwise.training import inputs

FILES = {
    "bad.svm": "1 1:1\n" * 6 + "1 3:14:1\n",
    "typo.csv": "a,y\n" + "p,1\nq,0\n" * 20 + "p,l\n",
    "late.csv": "user,item,city,price\n" + "u1,1,x,5\n" * 5 + "u1,1,x,five\n",
    "escape.csv": "a,\x1b[2J[bold]b\n1,2\n",
    "old.csv": "kept\n",
}


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train bad.svm -o new.fm", "bad.svm, line 7: '3:14:1' is not of the form index:value"),
        ("train nowhere.csv -t y -o m.fm", "cannot read nowhere.csv: there is no such file"),
        ("train clicks.csv -o m.fm", "name its target column"),
        ("train clicks.csv -t clack -o m.fm", "no column 'clack'; it has 'user'"),
        ("train escape.csv -t y -o m.fm", r"it has 'a', '\x1b[2J[bold]b'"),
        ("train typo.csv -t y -o m.fm", "line 42, column 'y': 'l' is no number"),
        ("train clicks.csv -t click -o m.fm --n-factors 0", "n_factors must be"),
        ("train clicks.csv -t click -o m.fm --memory much", "memory must be a size"),
        (
            "train clicks.csv -t click -o m.fm --task classification --loss poisson",
            "--loss does not",
        ),
        ("train clicks.csv -t click -o m.fm --class-weight heavy -q", "--class-weight must be"),
        ("train clicks.csv -t click -o m.fm --l2 x", "Invalid value for '--l2'"),
        ("train clicks.csv -t click", "Missing option '--output'"),
        (
            "train clicks.csv --continue-from m.fm -o new.fm --max-iter 2",
            "--max-iter does not apply",
        ),
        ("predict clicks.csv late.csv", "clicks.csv is damaged, or is not a fieldwise model"),
        ("predict m.fm late.csv -o old.csv", "late.csv, line 7, column 'price': 'five' is not a"),
        ("predict m.fm typo.csv -o old.csv", "typo.csv has no column 'user'"),
        ("predict m.fm clicks.csv --keep id", "no column 'id'"),
        ("predict m.fm clicks.csv --keep id --keep id", "no column 'id'; it has"),
        ("predict m.fm clicks.csv --interval 90", "--interval must be between 0 and 1"),
        ("predict m.fm clicks.csv --interval 0.9", "train it with --solver mcmc"),
        ("predict m.fm clicks.csv --side-table user=late.csv", "without a side table for 'user'"),
        ("train clicks.csv -t click -o m.fm --side-table late.csv", "like user=users.csv"),
        ("train clicks.csv -t click -o m.fm --side-table user=typo.csv", "has no column 'user'"),
        ("train clicks.csv -t click -o m.fm -q --side-table user=late.csv", "the id 'u1' again"),
        ("evaluate m.fm clicks.csv -t item", "the target is none of 0, 1"),
        ("inspect nowhere.fm", "there is no such file"),
        ("convert bad.svm -o old.csv", "text already"),
        ("import clicks.csv --tool xlearn -o m.fm", "is not a model of xlearn"),
        ("fit clicks.csv", "No such command 'fit'"),
    ],
)
def test_a_failure_is_one_line_and_changes_no_file(run, trained, command, cause):
    for name, content in FILES.items():
        Path(name).write_text(content)
    before = snapshot()
    status, out, err = run(command)
    assert (status > 0, out, err.count("\n"), snapshot()) == (True, "", 1, before)
    assert err.startswith("fieldwise: error: ") and cause in err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train clicks.csv -t click -o clicks.csv", "it is an input"),
        ("train *.csv -t click -o link.fm", "it is an input"),
        ("train clicks.csv -t click -o no/such.fm", "does not exist"),
        ("train clicks.csv -t click -o .", "it is a folder"),
        ("train clicks.csv -t click -o -", "cannot go to standard output"),
        ("train clicks.csv --continue-from m.fm -o m.fm", "it is an input"),
        ("train clicks.csv -t click -o new.fm --checkpoint m.fm", "cannot keep checkpoints"),
        ("train clicks.csv -t click -o m.fm --side-table user=m.fm", "it is an input"),
        ("predict m.fm clicks.csv -o m.fm", "it is an input"),
        ("convert clicks.csv -t click --names clicks.csv", "it is an input"),
    ],
)
def test_a_bad_output_is_refused_before_anything_is_read(run, trained, monkeypatch, command, cause):
    Path("link.fm").hardlink_to("clicks.csv")
    monkeypatch.setattr(inputs, "Scan", None)
    before = snapshot()
    status, _, err = run(command)
    assert (status, snapshot()) == (1, before)
    assert cause in err
