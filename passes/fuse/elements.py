"""One element of a tensor as a dataflow graph.

A movement op only changes the indices at which its operand is asked for, so it costs nothing:

    permute(x, [1, 0])[i, j]  ->  x[j, i]        pad(x, low=2)[i]  ->  x[i - 2] if 0 <= i - 2 < n
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from xdsl.ir import Operation, SSAValue

from ...dialects import ten
from ...dialects.index import ZERO, Guard, Index, Var, flatten, unflatten
from ...dialects.ten.indexing import Indexing
from ...dialects.types import I32, I64, DType, dtype_of, shape_of
from ..editing import before_barrier
from ..nests import Apply, Buffer, Check, Const, Dataflow, Load, Node, Position, ancestors
from .operands import home_of
from .stored import Expression

Indices = tuple[Index, ...]
Guards = tuple[Guard, ...]


class Elements(Dataflow):
    """Builds the graph of one nest. Under `guards`, an element's indices may be out of range."""

    def __init__(
        self,
        chosen: Mapping[SSAValue, Expression | None],
        buffer_of: Callable[[SSAValue], Buffer],
    ) -> None:
        super().__init__()
        self.chosen, self.buffer_of = chosen, buffer_of
        self.known: dict[tuple[SSAValue, Indices, Guards], Node] = {}
        self.barriers: set[ten.BarrierOp] = set()
        """The barriers that the graph reads through."""
        self.checks: list[Check] = []

    def element(self, value: SSAValue, at: Indices, guards: Guards = ()) -> Node:
        if 0 in shape_of(value) or any(guard.never for guard in guards):
            return self.const(0, dtype_of(value))
        if self.chosen[value] is None:
            return self.load(self.buffer_of(value), flatten(at, shape_of(value)), guards)
        if (node := self.known.get((value, at, guards))) is None:
            node = self.known[value, at, guards] = self.computed(value, at, guards)
        return node

    def computed(self, value: SSAValue, at: Indices, guards: Guards = ()) -> Node:
        """The element from its op's operands, even if `value` is stored."""
        op, outer = value.owner, self.location
        assert isinstance(op, Operation)
        self.location, pending, self.checks = op.location, self.checks, []
        node = self.with_checks(self._computed(op, value, at, guards))
        self.location, self.checks = outer, pending
        return node

    def _computed(self, op: Operation, value: SSAValue, at: Indices, guards: Guards) -> Node:
        match op:
            case ten.Elementwise():
                return self._elementwise(op, [self.element(x, at, guards) for x in op.operands])
            case ten.ConstantOp():
                return self.add(Const(op.value.data, dtype_of(value)))
            case ten.IotaOp():
                index, dtype = at[op.axis.data], dtype_of(value)
                if not (dtype.is_integer and _fits(index, dtype)):
                    return self.cast(self.position(index, narrowest(index)), dtype)
                return self.position(index, dtype)
            case ten.BarrierOp():
                self.barriers.add(op)
                return self.element(before_barrier(value), at, guards)
            case ten.ReshapeOp():
                shape, before = shape_of(value), shape_of(op.input)
                if self.chosen[op.input] is None:
                    return self.load(self.buffer_of(op.input), flatten(at, shape), guards)
                if len(shape) > 1 < len(before) and shape[-1] == before[-1]:
                    # Under a pad this index passes its end, and must not carry into the others.
                    source = (*unflatten(flatten(at[:-1], shape[:-1]), before[:-1]), at[-1])
                else:
                    source = unflatten(flatten(at, shape), before)
            case ten.BroadcastOp():
                pairs = zip(op.axes.data, shape_of(op.input), strict=True)
                source = tuple(ZERO if extent == 1 else at[axis] for axis, extent in pairs)
            case ten.PermuteOp():
                source = tuple(at[axis] for axis in ten.inverse_order(op.order.data))
            case ten.ReverseOp():
                pairs = enumerate(zip(at, shape_of(value), strict=True))
                source = tuple(n - 1 - i if axis in op.axes.data else i for axis, (i, n) in pairs)
            case ten.SliceOp():
                triples = zip(at, op.start.data, op.step.data, strict=True)
                source = tuple(index * step + start for index, start, step in triples)
            case ten.Attending():
                home = home_of(value)
                assert home is not None
                return self.element(home.result, tuple(at[n] for n in home.order.data), guards)
            case ten.PadOp():
                return self._pad(op, at, guards)
            case ten.GatherOp():
                return self._gather(op, at, guards)
            case ten.ScatterOp():
                return self._one_hot(op, at, guards)
            case _:
                assert isinstance(op, ten.ComputeOp)
                return self.body(op, dict(zip(op.axes.data, at, strict=True)), guards)
        return self.element(op.input, source, guards)

    def _elementwise(self, op: ten.Elementwise, args: Sequence[Node]) -> Node:
        if op.SIGNATURE == "compare" and args[0].dtype is I64:
            # Indices are i64 by default, but vectors of i32 hold twice as many.
            narrow = [self._narrowed(arg) for arg in args]
            args = narrow if all(arg.dtype is I32 for arg in narrow) else args
        return self.apply(op.MNEMONIC, *args, dtype=dtype_of(op.result))

    def _narrowed(self, node: Node) -> Node:
        if isinstance(node, Apply) and node.op is ten.CastOp and node.args[0].dtype is I32:
            return node.args[0]
        index = self._as_index(node)
        return self.position(index, I32) if index and _fits(index, I32) else node

    def guarded(self, value: SSAValue, at: Indices, own: Guards, outer: Guards, fill: Node) -> Node:
        """An element where the `own` guards hold, and `fill` elsewhere."""
        own = tuple(guard for guard in own if not guard.always)
        node = self.element(value, at, outer + own)
        fills_zero = isinstance(fill, Const) and not any(fill.data)
        if fills_zero and isinstance(node, Load) and set(own) <= set(node.access.guards):
            return node
        return self.apply("select", self.within(own), node, fill)

    def _pad(self, op: ten.PadOp, at: Indices, guards: Guards) -> Node:
        source: list[Index] = []
        inside: list[Guard] = []
        for index, n, low, gap in zip(
            at, shape_of(op.input), op.low.data, op.interior.data, strict=True
        ):
            inside.append(Guard(0, index - low, max((n - 1) * (gap + 1) + 1, 0)))
            inside.append(Guard(0, (index - low) % (gap + 1), 1))
            source.append((index - low) // (gap + 1))
        fill = self.element(op.value, (), guards)
        return self.guarded(op.input, tuple(source), tuple(inside), guards, fill)

    def body(self, op: ten.ComputeOp, point: Mapping[Var, Index], guards: Guards = ()) -> Node:
        """What a tensor expression yields at one point of its axes."""
        nodes: dict[SSAValue, Node] = {}
        for argument, input, read in zip(op.body.block.args, op.inputs, op.accesses, strict=True):
            access, zero = read.substitute(point), self.const(0, dtype_of(input))
            nodes[argument] = self.guarded(input, access.indices, access.guards, guards, zero)
        *inner, end = op.body.ops
        for each in inner:
            if isinstance(each, ten.ConstantOp):
                nodes[each.result] = self.add(Const(each.value.data, dtype_of(each.result)))
            else:
                assert isinstance(each, ten.Elementwise)
                nodes[each.result] = self._elementwise(each, [nodes[x] for x in each.operands])
        return nodes[end.operands[0]]

    def _gather(self, op: ten.GatherOp, at: Indices, guards: Guards) -> Node:
        source, valid = self.address(op, op.indices, at, guards)
        zero = self.const(0, dtype_of(op.result))
        return self.apply(
            "select", self.within(valid), self.element(op.input, source, guards + valid), zero
        )

    def _one_hot(self, op: ten.ScatterOp, at: Indices, guards: Guards) -> Node:
        ones = len(shape_of(op.indices[0])) - len(op.batch_axes)
        point = (*(at[a] for a in op.batch_axes), *[ZERO] * ones, *(at[a] for a in op.other_axes))
        target, valid = self.address(op, op.indices, point, guards)
        hit = self.within([*valid, *(Guard(0, at[a] - target[a], 1) for a in op.axes.data)])
        old, new = self.element(op.input, at, guards), self.element(op.updates, point, guards)
        return self.apply(
            "select", hit, new if op.kind.data == "set" else self.apply(op.kind.data, old, new), old
        )

    def address(
        self, op: Indexing, indices: Sequence[SSAValue], at: Indices, guards: Guards
    ) -> tuple[Indices, Guards]:
        """Where a gather or scatter finds the value at `at`, and whether it is not dropped."""
        shape, rank = shape_of(op.operands[0]), len(shape_of(indices[0]))
        address = dict(zip(op.batch_axes, at, strict=False))
        address |= zip(op.other_axes, at[rank:], strict=True)
        valid: list[Guard] = []
        for axis, value in zip(op.axes.data, indices, strict=True):
            node, extent, mode = self.element(value, at[:rank], guards), shape[axis], op.mode.data
            index = self._as_index(node)
            if index is not None and index.low >= 0 and index.high < extent:
                address[axis] = index
            elif mode == "drop":
                # Clamped to one past either end, so that a guard can tell.
                shifted = self._clamped_below(node, extent)
                address[axis] = self._checked(shifted, extent + 2, "clamp") - 1
                valid.append(Guard(0, address[axis], extent))
            else:
                if guards and mode != "clamp":
                    node = self.apply(
                        "select", self.within(guards), node, self.const(0, node.dtype)
                    )
                address[axis] = self._checked(node, extent, mode)
        return tuple(address[axis] for axis in range(len(shape))), tuple(valid)

    def _clamped_below(self, node: Node, extent: int) -> Node:
        """min(node, extent) + 1, in a type that holds it."""
        if extent < node.dtype.highest:
            node = self.apply("min", node, self.const(extent, node.dtype))
        wide = self.cast(node, I32 if node.dtype.bytes <= 4 and extent < I32.highest - 1 else I64)
        return self.apply("add", wide, self.const(1, wide.dtype))

    def _checked(self, node: Node, extent: int, mode: str) -> Index:
        check = self.add(Check(node, extent, mode))
        self.checks += [check] if mode != "clamp" else []
        return check.symbol.index

    def with_checks(self, node: Node, others: Iterable[Node] = ()) -> Node:
        """`node`, made to need every index check so far that neither it nor `others` need.

        An index into an axis of size 1, or into a broadcast, is in no address but can be wrong.
        """
        needed = set(ancestors([node, *others])) if self.checks else ()
        for check in dict.fromkeys(self.checks):
            if check not in needed:
                node = self.apply("select", self.apply("eq", check, check), node, node)
        self.checks = []
        return node

    def _as_index(self, node: Node) -> Index | None:
        """An integer as an index expression, if it is one that never overflows its type."""
        if not node.dtype.is_integer:
            return None
        index: Index | None = None
        if isinstance(node, Const):
            index = Index.of(int(node.value))
        elif isinstance(node, Position):
            index = node.offset
        elif isinstance(node, Apply) and node.op in (ten.MinOp, ten.MaxOp):
            index = self._as_clamp(node)
        elif isinstance(node, Apply) and node.op in (ten.AddOp, ten.SubOp, ten.MulOp, ten.CastOp):
            first = self._as_index(node.args[0])
            last = (
                first if node.args[0] is node.args[-1] else first and self._as_index(node.args[1])
            )
            if first is None or last is None:
                return None
            if node.op is ten.CastOp:
                index = first
            elif node.op is not ten.MulOp:
                index = first + last if node.op is ten.AddOp else first - last
            elif not (first.terms and last.terms):
                index = first * last.constant if first.terms else last * first.constant
        return index if index is not None and _fits(index, node.dtype) else None

    def _as_clamp(self, node: Apply) -> Index | None:
        """min(max(x, 0), n) or max(min(x, n), 0), as a checked index."""
        limits: dict[object, int] = {}
        inner: Node = node
        while (
            isinstance(inner, Apply)
            and inner.op in (ten.MinOp, ten.MaxOp)
            and inner.op not in limits
        ):
            rest, limit = sorted(inner.args, key=lambda arg: isinstance(arg, Const))
            if not isinstance(limit, Const):
                return None
            limits[inner.op], inner = int(limit.value), rest
        if limits.get(ten.MaxOp) != 0 or not 0 <= limits.get(ten.MinOp, -1) < 1 << 40:
            return None
        return self._checked(inner, limits[ten.MinOp] + 1, "clamp")


def _fits(index: Index, dtype: DType) -> bool:
    return dtype.lowest <= index.low and index.high <= dtype.highest


def narrowest(index: Index) -> DType:
    """i32 if it holds `index`, else i64."""
    return I32 if _fits(index, I32) else I64
