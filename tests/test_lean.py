"""`dialects/lean.py` does what xDSL's own classes and methods do."""

import gc
import weakref

import pytest
from xdsl.ir import OpResult

from backlit.dialects import ten
from backlit.dialects.lean import all_ops, copy_of, discard, ops_of
from backlit.dialects.parsing import parse, to_text
from backlit.frontend.cpython import long_lived

TEXT = """
func.func @main(%x: tensor<4x4xf32>, %y: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %sum = ten.add %x, %y : tensor<4x4xf32>
  %square = ten.contract "mk,kn->mn" %sum, %sum : tensor<4x4xf32>
  func.return %square : tensor<4x4xf32>
}
"""


@pytest.fixture
def module():
    return parse(TEXT)


def test_walks_and_copies_equal_those_of_xdsl(module):
    block = ten.public_functions(module)[0].body.block
    assert all_ops(module) == list(module.walk()) and all_ops(block) == list(block.walk())
    assert ops_of(block) == list(block.ops)
    copy = copy_of(module, {})
    copy.verify()
    assert to_text(copy, locations=True) == to_text(module.clone(), locations=True)
    assert set(all_ops(copy)).isdisjoint(all_ops(module))


def test_setting_an_operand_moves_its_use(module):
    block = ten.public_functions(module)[0].body.block
    (x, y), (add, product, _) = block.args, block.ops
    operands = product.operands
    operands[0], operands[1] = x, y
    assert (product.lhs, product.rhs) == (x, y) and add.result.first_use is None
    assert {(use.operation, use.index) for use in y.uses} == {(add, 1), (product, 1)}
    x.replace_all_uses_with(y)
    assert list(product.operands) == list(add.inputs) == [y, y] and x.first_use is None
    assert isinstance(add.result, OpResult) and add.inputs.types == (y.type, y.type)
    module.verify()


def test_discarded_ops_are_freed_without_the_collector(module):
    block = ten.public_functions(module)[0].body.block
    argument, first = block.args[0], weakref.ref(block.first_op)
    gc.disable()
    try:
        discard([block.detach_op(op) for op in ops_of(block)])
        assert first() is None and argument.first_use is None
    finally:
        gc.enable()


def test_long_lived_objects_skip_the_middle_generation_and_the_programs_garbage_does_not():
    class Cycle:
        def __init__(self):
            self.me = self

    thresholds, garbage = gc.get_threshold(), weakref.ref(Cycle())
    with long_lived(), long_lived():
        kept = [[] for _ in range(20 * thresholds[0])]
    assert garbage() is None and gc.get_threshold() == thresholds
    assert any(each is kept[-1] for each in gc.get_objects(2))
    with pytest.raises(KeyError), long_lived():
        raise KeyError
    assert gc.get_threshold() == thresholds
