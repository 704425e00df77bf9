"""Every write is atomic: a limit on the size of files ends it half way, and the old file stays."""

import json
import sys
from pathlib import Path

import pytest
from support import interactions, samples
from support.processes import run_python

from fieldwise import load

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and limits files' sizes")

SCRIPT = """
    import json, multiprocessing, resource, signal, sys
    import fieldwise, fieldwise.cli, fieldwise.exporting.export

    def write(command, is_killed):
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if is_killed else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        if not command.startswith("fieldwise."):
            sys.exit(fieldwise.cli.main(command.split()))
        try:
            exec(command)
        except OSError as error:
            sys.exit(str(error))

    for command in json.loads(sys.argv[1]):
        child = multiprocessing.get_context("fork").Process(
            target=write, args=(command, sys.argv[2] == "kill")
        )
        child.start()
        child.join()
        print(child.exitcode, flush=True)
"""
WRITERS = {
    "model.fm": "fieldwise.load('m.fm').save('old/model.fm')",
    "network.fm": "fieldwise.load('n.fm').save('old/network.fm')",
    "recommender.fm": "fieldwise.load('r.fm').save('old/recommender.fm')",
    "model.onnx": "fieldwise.load('m.fm').to_onnx('old/model.onnx')",
    **{
        f"scores.{suffix}": f"predict m.fm rows.parquet --output old/scores.{suffix}"
        for suffix in ("csv", "csv.gz", "csv.xz", "parquet")
    },
    "rows.ffm": "convert rows.parquet --target click --output old/rows.ffm",
}


@pytest.mark.parametrize("fault", ["full disk", "kill"])
def test_the_old_file_stays_whole(fault, tmp_path):
    table, y = samples.clicks()
    table.assign(click=y).to_parquet(tmp_path / "rows.parquet")
    samples.classifier().fit(table, y).save(tmp_path / "m.fm")
    load(tmp_path / "m.fm")  # caches the scorer's kernel, whose file would hit the limit first
    interactions.recommender(search=False).fit(interactions.plays()).save(tmp_path / "r.fm")
    (tmp_path / "n.fm").symlink_to(Path(__file__).parents[1] / "saved_models/format_1/fnn.fm")
    (old := tmp_path / "old").mkdir()
    for name in WRITERS:
        (old / name).write_text("old")
    process = run_python(SCRIPT, json.dumps(list(WRITERS.values())), fault, folder=tmp_path)
    assert [(old / name).read_text() for name in WRITERS] == ["old"] * len(WRITERS)
    drafts = [path.name.split(".", 2)[2] for path in old.glob(".*")]
    if fault == "kill":
        assert (set(process.stdout.split()), sorted(drafts)) == ({"-25"}, sorted(WRITERS))
    else:
        assert (set(process.stdout.split()), drafts) == ({"1"}, [])
        lines = [line.removeprefix("fieldwise: error: ") for line in process.stderr.splitlines()]
        assert lines == [f"cannot write old/{name}: File too large" for name in WRITERS]
