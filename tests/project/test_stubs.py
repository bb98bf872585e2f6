import subprocess
import sys

from tests.support.paths import ROOT


def test_the_stubs_are_those_of_the_proto_files(tmp_path):
    make = [
        "make",
        "--no-print-directory",
        "protos",
        f"PROTOS_OUT={tmp_path}",
        f"PROTOC_PYTHON={sys.executable}",
    ]
    subprocess.run(make, cwd=ROOT, check=True)
    fresh = {path.name: path.read_text() for path in (tmp_path / "protos").iterdir()}
    kept = {path.name: path.read_text() for path in (ROOT / "protos").glob("*_pb2*")}
    assert len(fresh) == 3 * len(list((ROOT / "protos").glob("*.proto")))
    assert kept == fresh, "the stubs are stale: run `make protos`"
