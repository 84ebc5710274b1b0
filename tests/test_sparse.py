"""Sparse matrices agree with dense f64 code and with SciPy, and cost what their entries do."""

import logging
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import torch
from staging import assert_trees_close, normal

import backlit as bl
from backlit.tools.run import main as backlit_run

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.append(str(EXAMPLES))

import factorize  # noqa: E402
import gat  # noqa: E402

M, N, K = 83, 131, 21


def skewed(m=M, n=N, count=9000, seed=0):
    """Some rows are full and many are empty, so segments cross chunks."""
    rng = np.random.default_rng(seed)
    rows, columns = (rng.random(count) ** 2 * m * 0.9).astype(int), rng.integers(0, n - 2, count)
    return sp.coo_array((rng.uniform(0.5, 1, count), (rows, columns)), (m, n)).tocsr()


def masked_softmax(x, mask, axis):
    return torch.nan_to_num(torch.where(mask, x, -1e30).softmax(axis)) * mask


def softmax(x, axis):
    return bl.sparse.softmax(x, axis) if bl.sparse.issparse(x) else masked_softmax(x, x != 0, axis)


def forms(xp, X, U, V):
    P = xp.log(1 + (U @ V.T) ** 2)
    relu = bl.nn.relu if xp is bl else torch.relu
    distances = xp.sum((U[:, None] - V[None]) ** 2, axis=-1)
    return {
        "cells": X * P,
        "sum": xp.sum(X * P),
        "right": (X * xp.tanh(U @ V.T)) @ V,
        "left": U.T @ (X / (2 + xp.sin(U @ V.T))),
        "rows": xp.sum(X * relu(U @ V.T), axis=1),
        "columns": (X * xp.exp(-distances / K)).sum(axis=0),
        "vector": X.T @ U[:, 0],
        "softmax of rows": softmax(X * (U[:, :1] + V[:, 0] + 9), 1) @ V,
        "softmax of columns": softmax(X.T * 3, 1) @ U,
        "residual": ((X != 0) * (U @ V.T - X)).T @ U,
        "poisson": xp.sum(U @ V.T - X * xp.log((U @ V.T) ** 2)),
        "einsum": xp.einsum("mn,nk,mk->k", X, V, U),
    }


def dense(tree):
    is_leaf = bl.sparse.issparse
    return [np.asarray(x.toarray() if is_leaf(x) else x) for x in tree]


def test_forms_and_their_gradients(target):
    X, U, V = skewed(), normal(M, K), normal(N, K)
    names = list(forms(torch, *map(torch.tensor, (X.toarray(), U, V))))

    def one(name, xp, *arguments):
        y = forms(xp, *arguments)[name]
        return xp.sum(xp.sin(y)), y

    everything = lambda *xs: [
        bl.grad(lambda *xs, n=n: one(n, bl, *xs), (0, 1, 2), True)(*xs) for n in names
    ]
    for name, (gradients, y) in zip(names, bl.jit(everything, target=target)(X, U, V)):
        tensors = [torch.tensor(x, requires_grad=True) for x in (X.toarray(), U, V)]
        loss, wanted = one(name, torch, *tensors)
        dX, dU, dV = torch.autograd.grad(loss, tensors, materialize_grads=True)
        expected = [wanted.detach(), dX * (tensors[0] != 0), dU, dV]
        assert bl.sparse.issparse(gradients[0])
        assert_trees_close({name: dense([y, *gradients])}, [x.numpy() for x in expected], 1e-11)


@pytest.mark.parametrize(("dtype", "k"), [("float32", 150), ("bfloat16", 40), ("int32", 3)])
def test_other_types_and_widths(compiled_target, dtype, k):
    X = bl.sparse.csr(skewed().sign(), dtype=dtype)
    U, V = (np.round(normal(n, k)).clip(-1, 1) for n in (M, N))
    fn = lambda X, U, V: ((X * (U @ V.T)) @ V, X.T @ U, (-X).max(axis=1), X.min(axis=0), X.max())
    got = bl.jit(fn, target=compiled_target)(X, bl.astype(U, dtype), bl.astype(V, dtype))
    for ours, theirs in zip(got, fn(skewed().sign().toarray(), U, V), strict=True):
        np.testing.assert_array_equal(ours, bl.astype(theirs, dtype))


def test_an_absent_entry_is_an_exact_zero(target):
    X, U, V = skewed(), np.abs(normal(M, K)), np.abs(normal(N, K))
    Y = X.multiply(skewed(seed=1).sign()).tocsr()

    def fn(U, V, X, Y):
        loss = lambda U, V: bl.sum(X * bl.log(U @ V.T)) + bl.sum(X @ V) + bl.sum(X / (U @ V.T))
        return bl.value_and_grad(loss, (0, 1))(U, V), ((X * np.inf) * Y != 0).sum()

    fn = bl.jit(fn, target=target)
    expected = fn(U, V, X, Y)
    U[-1], V[-1], V[-2] = 0, np.nan, np.inf  # a row and two columns without entries
    assert_trees_close(fn(U, V, X, Y), expected, 0)
    assert expected[1] == Y.nnz


def test_loops_branches_and_checkpoints(compiled_target):
    X, h, w = skewed(M, M), normal(M, K), normal(3, K, K) / K

    def loss(h, w, X):
        layer = bl.checkpoint(lambda h, w: bl.tanh(h + (X * bl.nn.relu(h @ h.T)) @ h @ w / M))
        h, _ = bl.scan(lambda h, w: (layer(h, w), None), h, w)
        return bl.cond(h.sum() > 0, lambda: (X @ h).sum(), lambda: (X.T @ h).sum())

    second = bl.grad(lambda h, w, X: bl.sum(bl.grad(loss)(h, w, X) ** 2), (0, 1))
    expected = bl.jit(second, target="numpy")(h, w, X.toarray())
    assert_trees_close(bl.jit(second, target=compiled_target)(h, w, X), expected, 1e-10)


ODD = {
    "unsorted and repeated": (([1.0, 2, 3, 4, 5], [3, 0, 3, 1, 1], [0, 3, 3, 5]), (3, 4)),
    "explicit zeros": (([0.0, 2, 0], [0, 1, 2], [0, 2, 3]), (2, 4)),
    "spare data": (([1.0, 2, 3], [0, 1, 2], [0, 1, 2]), (2, 4)),
    "no entries": (([], [], [0, 0, 0]), (2, 4)),
    "no rows": (([], [], [0]), (0, 4)),
    "one row": (([1.0, 2], [3, 1], [0, 2]), (1, 4)),
}


@pytest.mark.parametrize("case", ODD)
def test_odd_matrices_give_scipys_results(target, case):
    (data, *indices), shape = ODD[case]
    V = normal(4, 3)
    fn = bl.jit(lambda X: [X @ V, X.T @ (X @ V), (X * X).sum(axis=0), X * 2, X.nnz], target=target)
    for width in (np.int32, np.int64):
        parts = np.array(data, np.float64), *(np.array(each, width) for each in indices)
        (S := sp.csr_array(parts, shape, copy=True)).sum_duplicates()
        expected = dense([S @ V, S.T @ (S @ V), (S * S).sum(axis=0), S * 2, S.nnz])
        for X in (bl.sparse.csr(parts, shape), sp.csr_matrix(parts, shape), S.tocoo()):
            assert_trees_close(dense(fn(X)), expected, 1e-14)


def test_traced_indices(target):
    rng = np.random.default_rng(0)
    data, places = rng.normal(size=300), rng.integers(0, 20, (2, 300))
    S = sp.coo_array((data, tuple(places)), (20, 20)).tocsr()

    def fn(data, rows, columns, *csr):
        X, Y = bl.sparse.coo((data, (rows, columns)), (20, 20)), bl.sparse.csr(csr, (20, 20))
        slope = bl.grad(lambda d: (bl.sparse.coo((d, (rows, columns)), (20, 20)) ** 2).sum())(data)
        return [X, bl.sparse.softmax(X), X.sample(bl.ones((20, 20))).sum(), X * Y.T, X + Y.T, slope]

    got = bl.jit(fn, target=target)(data, *places, S.data, S.indices, S.indptr)
    D = S.toarray()
    weights = softmax(torch.tensor(D), 1).numpy()
    assert_trees_close(dense(got), [D, weights, S.nnz, D * D.T, D + D.T, 2 * D[*places]], 1e-13)
    assert got[0].nnz == S.nnz


@pytest.mark.parametrize(
    ("indices", "pointers"),
    [
        ([0, 4], [0, 1, 2]),
        ([0, -1], [0, 1, 2]),
        ([0, 1], [0, 3, 2]),
        ([0, 1], [1, 1, 2]),
        ([0, 1], [0, 1, 9]),
    ],
)
def test_broken_indices_are_errors(target, indices, pointers):
    parts = np.ones(2), np.array(indices), np.array(pointers)
    with pytest.raises(IndexError, match=r"test_sparse.py:\d+.*(out of range|row)"):
        bl.sparse.csr(parts, (2, 4))
    product = bl.jit(lambda X: X @ np.ones(4), target=target)
    product(X := sp.csr_array(np.eye(2, 4)))
    X.indices[:], X.indptr[:] = indices, pointers
    with pytest.raises(IndexError, match="argument X: "):
        product(X)
    with pytest.raises(IndexError, match="out of range"):
        np.asarray(
            bl.jit(lambda *xs: bl.sparse.csr(xs, (2, 4)) @ np.ones(4), target=target)(*parts)
        )


@pytest.mark.parametrize("shape", [(5000,), (5000, 3)])
def test_a_sorted_scatter_checks_its_order(target, shape):
    type = f"tensor<{'x'.join(map(str, shape))}xf32>"
    text = f"""func.func @main(%u: {type}, %i: tensor<5000xi32>) -> {type} {{
      %y = ten.scatter max %u into %u[%i] axes [0] strict sorted : {type}
      func.return %y : {type}
    }}"""
    scatter, ones = bl.compile(text, target=target), np.ones(shape, np.float32)
    indices = np.arange(5000, dtype=np.int32) // 3
    assert (np.asarray(scatter(ones, indices)) == 1).all()
    for place in (1, 16, 37, 64, 4096, 4999):  # in a vector, and between blocks and chunks
        with pytest.raises(IndexError, match="do not ascend"):
            np.asarray(scatter(ones, np.roll(indices, place)))


ROWS = np.array([[3, -1], [3, 40]])
NEVER_DENSE = {
    "distance": lambda X, U, V: ((X - U @ V.T) ** 2).sum(),
    "distances of columns": lambda X, U, V: ((U @ V.T - X * X) ** 2).sum(axis=0),
    "inner product": lambda X, U, V: ((X - U @ V.T) * (U @ (V * V).T + X)).sum(axis=1),
    "normal equations": lambda X, U, V: (X.T @ X) @ V,
    "halved": lambda X, U, V: (0.5 * (X - U @ V.T) ** 2 / 3).sum(),
    "longer paths": lambda X, U, V: X @ X.T @ X @ V / 99,
    "paths": lambda X, U, V: (X @ X.T).sum(axis=0),
    "rows": lambda X, U, V: X[ROWS] @ V,
    "columns": lambda X, U, V: (X * (U @ V.T))[:, ROWS[1]].T @ U,
    "row": lambda X, U, V: X[3] * V[:, 0],
    "block": lambda X, U, V: X.T[1:90:4, 2:9],
    "diagonals": lambda X, U, V: X.diagonal(2)[:70] + X.T.diagonal(-1)[:70],
}


@pytest.mark.parametrize("name", NEVER_DENSE)
def test_sums_products_and_blocks_need_no_dense_matrix(name, target):
    form, (X, U, V) = NEVER_DENSE[name], (skewed(count=900), normal(M, 3) / 9, normal(N, 3) / 9)
    step = bl.grad(lambda *xs: (bl.sum(bl.sin(y := form(*xs))), y), (0, 1, 2), True)
    gradients, y = bl.jit(step, target=target)(X, U, V)
    tensors = [torch.tensor(x, requires_grad=True) for x in (X.toarray(), U, V)]
    wanted = form(*tensors)
    dX, *others = torch.autograd.grad(wanted.sin().sum(), tensors, materialize_grads=True)
    expected = [wanted.detach(), dX * (tensors[0] != 0), *others]
    assert_trees_close(dense([y, *gradients]), [x.numpy() for x in expected], 1e-11)
    if target == "numpy":  # a dense matrix of this size would be refused
        bl.jit(step, target=target).compile(sp.eye_array(50_000), *[normal(50_000, 3)] * 2)


def test_a_distance_of_zero_is_not_negative_and_keeps_its_derivatives(target):
    distance = lambda U, X, V: ((X - U @ V.T) ** 2).sum()
    both = lambda U, X, V, t: (
        distance(U, X, V),
        bl.jvp(lambda U: bl.grad(distance)(U, X, V), (U,), (t,))[1],
    )
    step = bl.jit(both, target=target)
    for rng in map(np.random.default_rng, range(8)):
        U, V = (rng.normal(size=(n, 2)) * (np.arange(n) < 6)[:, None] for n in (40, 50))
        value, curvature = step(U, sp.csr_array(U @ V.T), V, t := rng.normal(size=(40, 2)))
        assert 0 <= float(value) < 1e-12
        assert_trees_close(curvature, 2 * t @ V.T @ V, 1e-12)


def test_elements_of_a_matrix_with_no_entries(target):
    diagonal = bl.jit(lambda X: X.diagonal(), target=target)(sp.csr_array((40, 50)))
    assert diagonal.tolist() == [0] * 40


def test_a_row_out_of_range_is_an_error(target):
    with pytest.raises(IndexError, match=r"test_sparse\.py"):
        np.asarray(bl.jit(lambda X, rows: X[rows], target=target)(skewed(), np.array([1, M])))


def test_a_huge_matrix_is_made_dense_only_on_request():
    X = bl.sparse.csr(sp.eye_array(3_000_000, dtype=np.float32))
    message = r"(?s)test_sparse.py:\d+.*3000000 x 3000000 .*[TG]iB.*toarray"
    for fn in (bl.jit(lambda X: (X + 1).sum(axis=0)), lambda X: X + 1, np.asarray):
        with pytest.raises(bl.CompileError, match=message):
            fn(X)
    small = bl.sparse.csr(sp.eye_array(10_000, dtype=np.float32))
    assert bl.jit(lambda X: X.toarray() + 1).compile(small).stats.result_bytes == 4e8
    ones = np.ones((3_000_000, 1), np.float32)
    assert bl.jit(lambda X, u: (X * (u @ u.T + 1)).sum())(X, ones) == 6e6


def test_another_graph_does_not_compile_again(caplog, tmp_path, monkeypatch):
    monkeypatch.setenv("BACKLIT_CACHE_DIR", str(tmp_path))
    caplog.set_level(logging.INFO, "backlit")
    n = bl.Dim("n", max=500)
    fn = bl.jit(
        lambda A, h: (A @ h, A * 2), target="cpu", dynamic_axes={0: {0: n, 1: n}, 1: {0: n}}
    )
    for nodes, count in [(50, 100), (400, 30_000), (7, 0)]:
        A, h = skewed(nodes, nodes, count), normal(nodes, 5)
        assert_trees_close(dense(fn(A, h)), dense([A @ h, A * 2]), 1e-13)
    assert len(caplog.records) == 1
    fn(sp.csr_array(np.ones((300, 300))), normal(300, 5))
    assert "more entries" in caplog.records[1].message


def edge_network(weights, X, features):
    W = X.with_data(bl.tanh(features @ weights) * X.data)
    return bl.sum(bl.sin(W.sum(axis=0)))


def edge_network_by_hand(weights, X, features):
    X, (weights, features) = (
        X.tocoo(),
        (torch.tensor(x).requires_grad_() for x in (weights, features)),
    )
    values = torch.tanh(features @ weights) * torch.tensor(X.data)
    sums = values.new_zeros(X.shape[1]).index_add(0, torch.tensor(X.col).long(), values)
    return [x.numpy() for x in torch.autograd.grad(sums.sin().sum(), (weights, features))]


@pytest.mark.parametrize("axes", [None, {2: {0: bl.Dim("edges", max=999)}}])
def test_features_of_the_entries_vary_with_them(target, axes):
    step = bl.jit(bl.grad(edge_network, (0, 2)), target=target, dynamic_axes=axes)
    executables = set()
    for count in (50, 170, 9):
        X = sp.random_array((30, 40), density=count / 1200, rng=count, format="csr")
        arguments = normal(3), X, normal(X.nnz, 3)
        assert_trees_close(step(*arguments), edge_network_by_hand(*arguments), 1e-12)
        executables.add(step.compile(*arguments))
    (executable,) = executables
    with pytest.raises(ValueError, match=r"argument features has the size 8"):
        executable(normal(3), X, normal(8, 3))


def test_as_many_entries_as_another_axis_is_long(target):
    X = sp.random_array((30, 30), density=30 / 900, rng=0, format="csr")
    x, values = normal(30), normal(30)
    assert_trees_close(bl.jit(lambda X, x: X @ x, target=target)(X, x), X @ x, 1e-13)
    both = bl.jit(lambda X, x, values: X.with_data(values) @ x, target=target)
    assert_trees_close(both(X, x, values), sp.csr_array((values, X.indices, X.indptr)) @ x, 1e-13)
    scaled = lambda X, x, values: X.with_data(values / np.sqrt(values.shape[0])) @ x
    declared = bl.jit(scaled, target=target, dynamic_axes={2: {0: bl.Dim("edges", max=99)}})
    assert_trees_close(declared(X, x, values), both(X, x, values / np.sqrt(30)), 1e-13)
    with pytest.raises(bl.CompileError, match=r"30 entries needs as many values, not .*29"):
        both(X, x, values[1:])


def test_an_executable_refuses_other_matrices():
    step = bl.jit(lambda X: X.sum(axis=0)).compile(bl.sparse.csr(skewed(count=50), max_nnz=100))
    np.testing.assert_allclose(step(skewed(count=90)), skewed(count=90).sum(axis=0))
    for X, message in [
        (skewed(), "100"),
        (skewed(n=9, count=5), "shape"),
        (normal(M, N), "sparse"),
    ]:
        with pytest.raises((TypeError, ValueError), match=rf"argument X.*{message}"):
            step(X)


def test_sparse_weights_train_and_are_saved(tmp_path):
    params, x = {"w": bl.sparse.csr(skewed()).T}, normal(5, N)
    optimizer = bl.optim.AdamW(0.1)

    @bl.jit(donate_argnums=(0, 1))
    def step(params, state):
        loss, gradients = bl.value_and_grad(lambda p: bl.mean((x @ p["w"]) ** 2))(params)
        return *optimizer.update(params, gradients, state), loss

    params, state, first = step(params, optimizer.init(params))
    bl.save(tmp_path / "run.safetensors", (params, state, skewed().tolil()))
    *loaded, other = bl.load(tmp_path / "run.safetensors")
    copied = pickle.loads(pickle.dumps((params, state)))
    assert step(*loaded)[2] == step(*copied)[2] == step(params, state)[2] < first
    assert (other.tocsr() != skewed()).nnz == 0


def test_outside_jit():
    S, T, D = skewed(), skewed(seed=1), normal(M, N)
    X = bl.sparse.csr(S)
    ours = [D * X, X / D, X - T, bl.tanh(X), X.T @ D, X + 1, X[3, 4], X.mean(axis=0), X @ X.T]
    theirs = [
        S * D,
        S / D,
        S - T,
        S.tanh(),
        S.T @ D,
        S.toarray() + 1,
        S[3, 4],
        S.mean(axis=0),
        S @ S.T,
    ]
    assert_trees_close(dense(ours), dense(theirs), 1e-12)
    assert [bl.sparse.issparse(x) for x in ours] == [True] * 4 + [False] * 5
    assert (X.indices.tolist(), X.T.indptr.tolist()) == (S.indices.tolist(), S.indptr.tolist())
    np.testing.assert_array_equal(S[np.asarray(X.row), np.asarray(X.col)], X.data)


def planned(fn, X, *shapes):
    arrays = (bl.ShapeDtypeStruct(shape, bl.float32) for shape in shapes)
    return bl.jit(fn, target="cuda-sim").compile(X, *arrays).stats


def test_factorizations_take_the_memory_of_their_entries():
    X = bl.sparse.csr(sp.eye_array(100_000, dtype=np.float32), max_nnz=5_000_000)
    gradient = bl.grad(factorize.poisson_loss, (1, 2))
    for step in (factorize.als_step, factorize.poisson_step, gradient):
        stats = planned(step, X, (100_000, 32), (100_000, 32))
        assert stats.arena_bytes <= 16 * 5e6 + 2 * 2 * 100_000 * 32 * 4 and stats.flops < 1e10


def test_a_gather_moves_into_a_product(compiled_target):
    loss = lambda U, V, i, j: bl.sum(bl.tanh(U @ V.T)[i, j] ** 2)
    step = bl.jit(bl.grad(loss, (0, 1)), target=compiled_target)
    factor, index = (
        bl.ShapeDtypeStruct((20_000, 32), bl.float32),
        bl.ShapeDtypeStruct([400_000], bl.int64),
    )
    stats = step.compile(factor, factor, index, index).stats
    assert stats.arena_bytes <= 32 << 20 and stats.flops <= 0.2e9


GATHERS = {
    "pairs": lambda U, V, i, j: bl.nn.relu(U @ V.T + V[:, 0])[i, j],
    "rows": lambda U, V, i, j: bl.nn.gelu(U @ V.T)[i[:9]],
    "along": lambda U, V, i, j: bl.take_along_axis(bl.tanh(U @ V.T), j[:M, None], axis=1),
    "dropped": lambda U, V, i, j: bl.exp(V @ U.T / 9).T.at[3 * i, j].get(mode="drop"),
    "masked": lambda U, V, i, j: bl.tril(U @ V.T)[i.reshape(2, -1), j.reshape(2, -1)],
}


@pytest.mark.parametrize("case", GATHERS)
def test_moved_gathers(compiled_target, case):
    rng = np.random.default_rng(0)
    arguments = normal(M, K), normal(N, K), rng.integers(-M, M, 200), rng.integers(0, N, 200)
    fn = bl.value_and_grad(lambda *xs: bl.sum(bl.sin(GATHERS[case](*xs))), (0, 1))
    step = bl.jit(fn, target=compiled_target).compile(*arguments)
    assert_trees_close(step(*arguments), bl.jit(fn, target="numpy")(*arguments), 1e-12)
    assert step.stats.flops < M * N * K
    if case == "pairs":
        with pytest.raises(IndexError, match=r"test_sparse\.py"):
            np.asarray(step(*arguments[:3], arguments[3] + N)[0])


def test_the_examples_agree_with_dense_code(compiled_target, monkeypatch):
    X, U, V = skewed(), np.abs(normal(M, 4)), np.abs(normal(N, 4))
    both = lambda *xs: (factorize.als_step(*xs), factorize.poisson_step(*xs))
    expected = bl.jit(both, target="numpy")(X.toarray(), U, V)
    assert_trees_close(bl.jit(both, target=compiled_target)(X, U, V), expected, 1e-9)

    rng = np.random.default_rng(0)
    params, (A, *rest) = gat.init([8, 8, 4], rng), gat.made_up_graph(90, 4, 8, rng)
    got = bl.jit(gat.step, target=compiled_target)(params, A, *rest)
    edges = np.asarray(A) != 0
    monkeypatch.setattr(bl.sparse, "softmax", lambda x: bl.nn.softmax(bl.where(edges, x, -np.inf)))
    assert_trees_close(got, gat.step(params, A.toarray(), *rest), 1e-5)


@pytest.mark.slow
def test_the_examples_learn():
    run = lambda *words: subprocess.check_output([sys.executable, *words], cwd=EXAMPLES).split()
    for method in factorize.METHODS:
        losses = list(map(float, run("factorize.py", method)[3::4]))
        assert losses[-1] < losses[0]
    assert float(run("gat.py")[-1]) > 0.9


def test_backlit_run_reads_scipys_files(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, u, v = skewed(900, 700), normal(900, 16), normal(700, 16)
    np.savez("factors.npz", u=u, v=v)
    sp.save_npz("x.npz", X.tocsc())
    scipy.io.mmwrite("x.mtx", X)
    run = lambda name: backlit_run(
        [
            str(EXAMPLES / "poisson.mlir"),
            "--inputs",
            name,
            "--inputs",
            "factors.npz",
            "--outputs",
            "out.npz",
        ]
    )
    rates = abs(u) @ abs(v).T
    for name in ("x.npz", "x=x.mtx"):
        assert run(name) == 0
        wanted = rates.sum() - (X * np.log(rates)).sum()
        np.testing.assert_allclose(np.load("out.npz")["result0"], wanted, 1e-5)
    Path("cut.mtx").write_bytes(Path("x.mtx").read_bytes()[:999])
    sp.save_npz("small.npz", skewed())
    X.indices[5] = 700
    sp.save_npz("broken.npz", X)
    faults = {
        "cut.mtx": "cannot read",
        "small.npz": "900 x 700",
        "broken.npz": "out of range",
        "u=x.npz": "twice",
    }
    for name, message in faults.items():
        assert run(name) == 1 and message in capsys.readouterr().err
