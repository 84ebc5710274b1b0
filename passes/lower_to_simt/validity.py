"""Whether a schedule, which may have been written by hand, covers its nest exactly once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields

from ...dialects.simt import SLAB, WARP
from ...dialects.target import Target
from ..nests import Cumulate, Form, Nest, form_of, rows_form, volume
from ..nests.matrices import Matrices
from ..rounding import ceil_div
from ..schedule.cuda import TRANSPOSE_TILE, payload_of
from ..schedule.cuda_attention import BY_GROUPS, MIN_WIDTH, Tiling, suits_warpgroups, sweeps_of
from ..schedule.cuda_product import TENSOR_TILES, first_rounding
from ..schedule.cuda_sizes import BLOCK, VECTOR_BYTES
from .engines import Multipliers

Numbers = Mapping[str, int]

_POWERS = {"lanes": 16, "team": BLOCK, "rows": 128, "columns": 256, "depth": 256, "step": 128}
_MAY_BE_ZERO = ("along", "resident", "swap", "tensor", "warps_across", "lag")
_MOST_UNROLLED = 16


def problem_with(nest: Nest, target: Target) -> str | None:
    """What is wrong with the nest's schedule, if anything."""
    assert nest.schedule is not None
    strategy, numbers = nest.schedule.strategy, nest.schedule.numbers
    if strategy not in _STRATEGIES:
        return f"CUDA has no strategy '{strategy}'"
    is_grouped = strategy == "group_product" or numbers.get("tensor") == BY_GROUPS
    if is_grouped and not target.has_warpgroups:
        return "warpgroups need a 'host.target' with sm = 90"
    names, count_blocks = _STRATEGIES[strategy]
    if set(numbers) != {*names.split(), "blocks"}:
        return f"on CUDA, '{strategy}' takes {', '.join([*names.split(), 'blocks'])}"
    for name, number in numbers.items():
        is_power = number & number - 1 == 0 and number <= _POWERS.get(name, 0)
        too_many = number > {"unroll": _MOST_UNROLLED, "inner": len(nest.axes)}.get(name, number)
        if number < (name not in _MAY_BE_ZERO) or too_many or (name in _POWERS and not is_power):
            return f"{name} cannot be {number}"
    if isinstance(form := form_of(nest), str) and strategy != "rows":
        return form
    blocks = count_blocks(nest, Form("rows") if isinstance(form, str) else form, numbers)
    if not blocks:
        return "its strategy and numbers do not suit the nest"
    return None if blocks == numbers["blocks"] else f"these numbers need blocks = {blocks}"


# Each of these gives the blocks that a schedule needs, or 0 if it does not suit the nest.


def _cells(nest: Nest, form: Form, numbers: Numbers) -> int:
    lanes = numbers["lanes"]
    if nest.foldings or form.row or (len(nest.axes) > 1 and nest.axes[-1].extent % lanes):
        return 0
    return ceil_div(volume(nest.axes) // lanes, BLOCK * numbers["unroll"])


def _transpose(nest: Nest, form: Form, numbers: Numbers) -> int:
    if nest.foldings or form.row or len(nest.axes) < 2:
        return 0
    down, across = (ceil_div(axis.extent, TRANSPOSE_TILE) for axis in nest.axes[-2:])
    return volume(nest.axes[:-2]) * down * across


def _rows(nest: Nest, _: Form, numbers: Numbers) -> int:
    row = nest.axes[-numbers["inner"] :]
    others = [axis for axis in nest.axes[: -len(row)] if axis != nest.share]
    along, lanes, team, pieces = (numbers[x] for x in ("along", "lanes", "team", "pieces"))
    across = [node for node in nest.foldings if set(node.over) != set(row)]
    is_cut = pieces > 1 or not all(node.per is None for node in nest.foldings if node not in across)
    row_lanes, other_lanes = (lanes, 1) if along else (1, lanes)
    groups = ceil_div(volume(others), BLOCK // team * other_lanes * numbers["steps"])
    shares = nest.share.extent if nest.share else 1
    suits = (
        nest.foldings
        and (nest.share or rows_form(nest, row))
        and (volume(row if along else others) % lanes == 0 or (along and len(row) == 1))
        and numbers["chunks"] * pieces * team * row_lanes >= volume(row)
        and (numbers["chunks"] <= _MOST_UNROLLED or not numbers["resident"])
        and (not across or (along and shares >= groups and all(node.per for node in across)))
        and (not is_cut or all(x.per and (across or shares == pieces) for x in nest.foldings))
        and (numbers["resident"] or team == BLOCK or all(x.axes <= {nest.share} for x in across))
    )
    return (shares if across else groups) * pieces if suits else 0


def _free(nest: Nest, form: Form, numbers: Numbers) -> int:
    """The points of an ordered nest that may go at once; 0 if its axes are in another order."""
    cut = len(nest.axes) - numbers["inner"]
    is_ordered = form.kind == "ordered" and nest.axes[cut:] == form.row
    return volume(nest.axes[:cut]) if is_ordered else 0


def _cumulate(nest: Nest, form: Form, numbers: Numbers) -> int:
    if len(nest.of_type(Cumulate)) != 1 or numbers["inner"] != 1:
        return 0
    return ceil_div(_free(nest, form, numbers), BLOCK // numbers["team"])


def _serial(nest: Nest, form: Form, numbers: Numbers) -> int:
    vectors, rest = divmod(_free(nest, form, numbers), numbers["lanes"])
    return 0 if rest or nest.foldings else ceil_div(vectors, BLOCK)


def _owners(nest: Nest, form: Form, numbers: Numbers) -> int:
    store, *others = nest.stores
    payload = volume(payload_of(store, nest.axes[: -numbers["inner"]]))
    if others or nest.foldings or not store.symbols or payload % numbers["lanes"]:
        return 0
    warps = _free(nest, form, numbers) // payload * ceil_div(payload, WARP * numbers["lanes"])
    return ceil_div(warps * numbers["owners"], BLOCK // WARP)


def _product(nest: Nest, form: Form, numbers: Numbers) -> int:
    if form.product is None or len(form.product.dots) > 1:
        return 0
    matrices = Matrices.of(nest, bool(numbers["swap"]))
    tile, size = (numbers["rows"], numbers["columns"]), matrices.left.dtype.bytes
    if "lag" in numbers:
        is_known = tile[0] == 128 and size == 2 and min(tile[1], numbers["depth"]) >= SLAB
        is_known &= numbers["lag"] <= min(1, max(numbers["stages"] - 2, 0))
    elif numbers["warps_across"]:
        is_known = TENSOR_TILES.get(tile) == numbers["warps_across"]
        is_known &= size == 2 or all(dot.tf32 for dot in matrices.dots)
    else:
        is_known = min(tile) >= Multipliers.WIDTH and size > 2
    suits = (
        is_known
        and numbers["depth"] * size >= 2 * VECTOR_BYTES
        and numbers["lanes"] * first_rounding(nest).dtype.bytes <= VECTOR_BYTES
        and matrices.width % numbers["lanes"] == 0
    )
    tiles = ceil_div(matrices.height, tile[0]) * ceil_div(matrices.width, tile[1])
    return matrices.count * tiles if suits else 0


def _attention(nest: Nest, form: Form, numbers: Numbers) -> int:
    tiling = Tiling(*(numbers[each.name] for each in fields(Tiling)))
    if (attention := form.attention) is None or tiling.head & tiling.head - 1:
        return 0
    dot, sweeps = attention.inner[0].dot, sweeps_of(attention)
    is_grouped = tiling.tensor == BY_GROUPS and suits_warpgroups(attention)
    is_grouped &= tiling.step >= 32 and tiling.stages > 2 and all(map(tiling.is_whole, sweeps))
    suits = (
        (is_grouped or tiling.tensor == (dot.args[0].dtype.bytes == 2 or dot.tf32))
        and (tiling.rows == 128 or not tiling.tensor)
        and min(tiling.rows, tiling.step, tiling.head) >= MIN_WIDTH
        and all(map(tiling.fits, sweeps))
    )
    return volume(attention.batch) * sum(map(tiling.blocks, sweeps)) if suits else 0


_STRATEGIES: dict[str, tuple[str, Callable[[Nest, Form, Numbers], int]]] = {
    "cells": ("lanes unroll", _cells),
    "transpose": ("", _transpose),
    "rows": ("inner along lanes team chunks resident steps pieces unroll", _rows),
    "cumulate": ("inner team along", _cumulate),
    "serial": ("inner lanes", _serial),
    "owners": ("inner lanes owners", _owners),
    "product": ("swap rows columns depth stages warps_across lanes", _product),
    "group_product": ("swap rows columns depth stages lag lanes", _product),
    "attention": ("tensor rows step stages head", _attention),
}
