import json

import pytest

from autoremat.planner import Op, Problem, files, load_graph, problem, save_graph

from graphs import chain, random_problem


@pytest.fixture
def saved(tmp_path):
    save_graph(chain(3), tmp_path / "graph.json")
    return tmp_path / "graph.json"


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_round_trip(tmp_path, encoding):
    path = tmp_path / "graph.json"
    save_graph(random_problem(1), path)
    pretty = json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n")
    path.write_bytes(pretty.encode(encoding))
    assert load_graph(path) == random_problem(1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: d.update(version=5), "version 5, newer"),
        (lambda d: d.update(format="other"), "not an autoremat graph"),
        (lambda d: d["ops"][0].update(reads=[2]), "cycle: 'f0' -> 'f1' -> 'f2' -> 'f0'"),
        (lambda d: d["ops"][0].update(reads=[3]), "before it is made"),
        (lambda d: d["ops"][1].update(reads=[99]), "storage 99, which does not exist"),
        (lambda d: d["ops"][1].update(cost="1"), r"ops\.1\.cost"),
        (lambda d: d["ops"][1].update(cost=-1), "finite cost"),
        (lambda d: d["ops"][1].update(worksapce=5), "worksapce"),
        (lambda d: d["ops"][1].update(makes=[0]), "made twice"),
        (lambda d: d["storages"][0].update(size=1 << 70), "size"),
        (lambda d: d.pop("storages"), "storages"),
    ],
)
def test_a_bad_graph_is_refused_with_its_cause(saved, change, cause):
    edit(saved, change)
    with pytest.raises(ValueError, match=cause):
        load_graph(saved)


@pytest.mark.parametrize("length", [0, 1, 50, -3])
def test_a_truncated_file_is_called_that(saved, length):
    saved.write_bytes(saved.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"graph\.json' is cut short"):
        load_graph(saved)


def test_a_graph_beyond_the_limit_is_refused():
    with pytest.raises(ValueError, match="500,001 operators"):
        Problem((Op("a", 1),) * (problem.MAX_OPS + 1), ())


def test_a_failed_write_leaves_the_old_file(saved):
    with pytest.raises(UnicodeError):
        files.write_atomically(saved, "\ud800")
    assert load_graph(saved) == chain(3)
    assert list(saved.parent.iterdir()) == [saved]
