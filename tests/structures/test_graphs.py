import subprocess
import sys

import numpy as np
import pytest
import torch
from matching_support import bundled, edges_of, scipy_edges
from support import assert_same

from shardforge.collate import delaunay, delaunay_graph, pad_and_stack
from shardforge.errors import TransformError
from shardforge.structures import GraphBatch

SIZE = (256, 256)


def test_the_edges_and_attributes_of_a_known_graph():
    graph = delaunay_graph([(0, 0), (128, 0), (0, 64), (200, 200)], SIZE)
    assert edges_of(graph) == [(0, 1), (0, 2), (1, 0), (1, 2), (1, 3), (2, 0), (2, 1), (2, 3), (3, 1), (3, 2)]
    assert graph.edge_index.dtype == torch.int64
    assert_same(graph.edge_attr[0], torch.tensor([0.25, 0.5]))
    assert_same(graph.pos, torch.tensor([(0, 0), (128, 0), (0, 64), (200, 200)]) / 256)
    assert_same(graph.x, graph.pos)


def test_each_axis_is_divided_by_its_own_side():
    graph = delaunay_graph([(50, 10), (100, 20)], (20, 200))
    assert graph.pos.tolist() == [[0.25, 0.5], [0.5, 1.0]]
    assert graph.edge_attr.tolist() == [[0.375, 0.25], [0.625, 0.75]]


def on_a_circle(rng, count):
    angles = rng.uniform(0, 7, count)
    return 128 + 100 * np.stack([np.cos(angles), np.sin(angles)], axis=1)


def jolted(rng, points):
    return points + rng.normal(0, 10 ** rng.uniform(-15, 0), points.shape)


LAYOUTS = {
    "scattered": lambda rng, n: rng.uniform(0, 256, (n, 2)),
    "resized pixels": lambda rng, n: rng.integers(0, 60, (n, 2)) * 256 / (61, 83),
    "coarse grid": lambda rng, n: rng.integers(0, 5, (n, 2)) * 50.0,
    "nearly a grid": lambda rng, n: jolted(rng, rng.integers(1, 6, (n, 2)) * 40.0),
    "nearly a circle": lambda rng, n: jolted(rng, on_a_circle(rng, n)),
    "nearly a line": lambda rng, n: jolted(rng, rng.uniform(20, 200, (n, 1)) * (1, 0.7)),
    "cluster": lambda rng, n: jolted(rng, np.full((n, 2), 200.0)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_graphs_equal_scipys(layout):
    rng = np.random.default_rng(1)
    for count in [*rng.integers(0, 14, 300), 23, 30, 48, 49, 200]:
        points = LAYOUTS[layout](rng, count)
        assert edges_of(delaunay_graph(points, SIZE)) == scipy_edges(points), points.tolist()


def test_ordinary_points_need_no_qhull(monkeypatch):
    calls, original, rng = [], delaunay._joined_by_qhull, np.random.default_rng(0)
    monkeypatch.setattr(delaunay, "_joined_by_qhull", lambda points: calls.append(1) or original(points))
    for _ in range(300):
        delaunay_graph(rng.uniform(0, 256, (12, 2)), SIZE)
    assert len(calls) < 10


@pytest.mark.parametrize(
    "points", [[], [(3, 4)], [(3, 4), (5, 6)], [(0, 0)] * 2, [(7, 7)] * 4, [(1, 2), (2, 4), (3, 6), (9, 18)]]
)
def test_points_that_cannot_be_triangulated_are_all_joined(points):
    count, graph = len(points), delaunay_graph(np.reshape(points, (-1, 2)), SIZE)
    assert edges_of(graph) == [(i, j) for i in range(count) for j in range(count) if i != j]
    assert (graph.edge_index.shape, graph.edge_attr.shape) == ((2, count * (count - 1)), (count * (count - 1), 2))


def test_a_repeated_point_stays_isolated():
    graph = delaunay_graph([(0, 0), (9, 0), (0, 9), (9, 0)], SIZE)
    assert sorted(graph.edge_index[0].bincount(minlength=4).tolist()) == [0, 2, 2, 2]


@pytest.mark.parametrize("point", [(-0.01, 5), (5, np.nan), (np.inf, 5)])
def test_negative_and_undefined_points_are_refused(point):
    with pytest.raises(TransformError, match="finite and not negative"):
        delaunay_graph([(1, 1), point], SIZE)


def some_graphs():
    rng = np.random.default_rng(0)
    return [delaunay_graph(rng.uniform(0, 256, (count, 2)), SIZE) for count in (5, 1, 0, 9, 2, 1)]


@pytest.mark.filterwarnings("ignore")
def test_batches_equal_pytorch_geometrics():
    data = pytest.importorskip("torch_geometric.data")
    theirs = [data.Data(**vars(graph)) for graph in some_graphs()]
    expected, batch = data.Batch.from_data_list(theirs), pad_and_stack(some_graphs())
    for found in (batch, batch.to_pyg(), pad_and_stack(theirs)):
        assert (found.num_graphs, found.num_nodes, found.num_edges) == (6, 18, expected.num_edges)
        for name in ("edge_index", "edge_attr", "x", "pos", "batch", "ptr"):
            assert_same(getattr(found, name), expected[name])
    assert isinstance(batch.to_pyg(), data.Batch)
    assert_same(batch.to_pyg()[3].edge_index, theirs[3].edge_index)


def test_a_batch_splits_again_with_a_models_features():
    graphs = some_graphs()
    batch = GraphBatch.from_data_list(graphs)
    assert_same([vars(each) for each in batch.to_data_list()], [vars(each) for each in graphs])
    batch.x = torch.arange(18.0)[:, None]
    assert batch.to_data_list()[4].x.tolist() == [[15], [16]]


def test_to_moves_every_tensor_and_leaves_the_original():
    batch = GraphBatch.from_data_list(some_graphs())
    assert [value.is_meta for value in vars(batch.to("meta")).values()] == [True] * 6
    assert batch.x.is_cpu


@pytest.mark.slow
def test_pytorch_geometric_is_optional():
    program = f"""
import sys
sys.modules["torch_geometric"] = None
import shardforge
graphs = next(iter(shardforge.loader({bundled("Willow")!r}, 2)))["edges"][0]
print(len(graphs.to_data_list()))
graphs.to_pyg()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "2\n"
    assert "pip install torch-geometric" in result.stderr


def test_pad_and_stack_recurses_and_pads_every_axis():
    first = {"name": "a", "parts": [np.ones((1, 3), np.float32), torch.tensor(4)], "inner": {"n": np.int64(1)}}
    second = {"inner": {"n": np.int64(2)}, "parts": (torch.full((2, 1), 2.0), torch.tensor(5)), "name": "b"}
    padded = torch.tensor([[[1.0, 1, 1], [0, 0, 0]], [[2, 0, 0], [2, 0, 0]]])
    expected = {"name": ["a", "b"], "parts": [padded, torch.tensor([4, 5])], "inner": {"n": torch.tensor([1, 2])}}
    assert_same(pad_and_stack([first, second]), expected)


def test_pad_and_stack_loses_no_fraction_to_the_first_items_type():
    assert pad_and_stack([np.array([1]), np.array([0.5, 2])]).tolist() == [[1, 0], [0.5, 2]]


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([{"a": ["x"]}, {"a": ["x", "y"]}], r"item\['a'\]: the lists have the lengths \[1, 2\]"),
        ([{"a": "x"}, {"a": "x", "b": "y"}], "only some have the key 'b'"),
        ([[None], [None]], r"item\[0\]: found NoneType"),
        ([1, 2], "found int"),
        (["x", np.ones(1)], "found ndarray and str"),
        ([np.ones(2), np.ones((2, 2))], "1 and 2 axes"),
        ([np.array(["x"])], "cannot be a tensor"),
        ([], "at least one"),
    ],
)
def test_pad_and_stack_says_what_it_cannot_join(items, message):
    with pytest.raises(TransformError, match=message):
        pad_and_stack(items)
