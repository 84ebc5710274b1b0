"""Moves with a sparse matrix, and gathers from a product. The oracle gets them as dense algebra."""

import numpy as np

import backlit as bl
from backlit.dialects.sizes import bound, lowest

from .primitives import move
from .program import IS_REFERENCE, Rejected
from .sizes import now

CHAINS = [lambda x: x, bl.tanh, bl.nn.relu, lambda x: bl.log(x * x + 1), lambda x: 1 / (2 + abs(x))]
FORMS = {
    "cells": lambda X, P, U, V: X * P,
    "sum": lambda X, P, U, V: bl.sum(X * P),
    "right": lambda X, P, U, V: (X * P) @ V,
    "left": lambda X, P, U, V: U.T @ (P * X),
    "rows": lambda X, P, U, V: bl.sum(X / (2 + P * P), axis=1),
    "columns": lambda X, P, U, V: bl.sum(bl.tanh(X) * P, axis=0),
    "distance": lambda X, P, U, V: bl.sum((X - U @ V.T) ** 2, axis=1),
    "twice": lambda X, P, U, V: (X.T @ (X * P)) @ V,
    "minibatch": lambda X, P, U, V: (X * P)[bl.asarray([0, -1, 0])] @ V,
    "strip": lambda X, P, U, V: X.T[:1, ::2],
    "residual": lambda X, P, U, V: (X * (P - X)).T @ U,
}


def _factors(p):
    """Finite ones of 32 bits or more: dense code would round, and spread NaNs, elsewhere."""
    U = p.pick("f", rank=2)
    if p.wild or p[U].ndim != 2 or p[U].dtype.itemsize < 4 or p[U].may_be_empty:
        raise Rejected
    m, n = p[U].shape[0], p.extent()
    if not lowest(n) or bound(m) * bound(n) > p.most:
        raise Rejected
    return U, p.like((n, p[U].shape[1]), p[U].dtype)


def _pairs(p, count, m, n):
    """Rows and columns that every size has. Most lie in a few rows."""
    rng, size = np.random.default_rng(p.rng.getrandbits(32)), p.largest([count])
    rows = (rng.random(size) ** p.rng.choice([1, 6]) * lowest(m)).astype(np.int32)
    return rows, rng.integers(0, lowest(n), size)


@move(1.2)
def sparse_form(p):
    (U, V), name, chain = _factors(p), p.rng.choice(list(FORMS)), p.rng.choice(CHAINS)
    sides, count = (p[U].shape[0], p[V].shape[0]), p.extent() * p.rng.choice([1, 9])
    data, indices = p.fresh([count], p[U].dtype), _pairs(p, count, *sides)
    is_fixed = all(bound(n) == lowest(n) for n in (count, *sides)) and p.chance(0.7)

    def function(U, V, data, *traced):
        places = traced or indices
        if IS_REFERENCE.get():
            X = bl.zeros(now(sides), data.dtype).at[places].add(data)
        else:
            X = bl.sparse.coo((data, places), now(sides))
        result = FORMS[name](X, chain(bl.matmul(U, V.T)), U, V)
        return result.toarray() if bl.sparse.issparse(result) else result

    traced = [] if is_fixed else [p.input(each, [count]) for each in indices]
    p.add(f"sparse {name}", function, U, V, data, *traced)


@move(0.6)
def gathered_product(p):
    (U, V), chain, both = _factors(p), p.rng.choice(CHAINS), p.chance(0.7)
    m, n = p[U].shape[0], p[V].shape[0]
    count = max(1, bound(m) * bound(n) // 16 if both else bound(m) // 2)
    places = [p.input(each) for each in _pairs(p, count, m, n)[: 1 + both]]
    p.add("gathered product", lambda U, V, *at: chain(bl.matmul(U, V.T))[at], U, V, *places)
