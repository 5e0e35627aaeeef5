"""The private interfaces of Paddle that `exact` relies on. A new release that changes one fails here by name."""

import re
from pathlib import Path

import paddle
import pytest
from paddle import nn
from paddle.base import core

from anybatch.paddle import exact
from anybatch.paddle._exact import _pir
from anybatch.paddle._exact._operations import READERS
from tests.paddle_exact.compare import noise, pad


@pytest.mark.parametrize(
    "name", ["CONVERSION", "VIEW_TEST", "NEW_TENSOR", "NUMBERS_AS_VALUES", "BROADCAST_SHAPE"]
)
def test_the_functions_that_a_trace_replaces_are_there(name):
    assert callable(getattr(*getattr(_pir, name)))


def test_signatures_are_those_of_paddles_header():
    """A signature in another order would give an operation the wrong attributes."""
    header = (Path(paddle.__file__).parent / "include/paddle/phi/api/include/api.h").read_text()
    declared = {}
    for name, text in re.findall(r"PADDLE_API .*? (\w+)\((.*)\);", header):
        text = re.sub(r"\{[^}]*\}|, paddle::optional<[^=]*predefined_out.*", "", text)
        declared[name] = [part.partition("=")[0].split()[-1] for part in text.split(", ") if part]
    names = [name for name in READERS if name in declared and _pir.signature(name)]
    # These two are always read by a rule.
    names = [name for name in names if name not in ("empty", "empty_like")]
    assert len(names) > 150
    for name in names:
        assert [parameter.name for parameter in _pir.signature(name)] == declared[name], name


def test_a_program_lists_each_operation_once_and_shows_its_operands():
    program, operands = _pir.PirProgram(), []
    with program.building(lambda operand: operands.append(operand) or operand):
        x = program.placeholder([1, -1], paddle.float32)
        y = _pir.kernels.relu(x)
        assert [operation.name() for operation in program.new_operations()] == ["pd_op.relu"]
        _pir.kernels.scale_(y, 2.0, 0.0, True)
        assert _pir.writes_to_operands(program.new_operations()[-1])
        assert not program.new_operations()
        with program.paused():
            assert paddle.ones([1]).tolist() == [1]
        _pir.set_shape(y, [1, 4], like=y)
        assert list(y.shape) == [1, 4]
    assert list(map(_pir.identity, operands)) == [_pir.identity(x), _pir.identity(y)]


def test_a_layer_says_whether_it_takes_batch_statistics():
    layers = [nn.BatchNorm(2), nn.BatchNorm2D(2), nn.BatchNorm2D(2, use_global_stats=True), nn.ReLU()]
    assert list(map(_pir.takes_batch_statistics, layers)) == [True, True, False, False]
    for layer in layers:
        layer.eval()
    assert not any(map(_pir.takes_batch_statistics, layers))


def test_a_trace_holds_autocasts_conversions_and_is_kept_apart(monkeypatch):
    """`auto_cast` refuses a CPU, so this sets what it would set on a GPU."""
    fast, batch = exact(lambda x: paddle.concat([x, x], 2), strict=True), pad(noise((2, 3), (4, 3)))
    assert fast(*batch).dtype == paddle.float32
    settings, lists = core._get_amp_attrs(), core._get_amp_op_list()
    monkeypatch.setattr(settings, "_amp_dtype", "bfloat16")
    monkeypatch.setattr(settings, "_amp_level", core.AmpLevel.O1)
    core._set_amp_op_list({"concat"}, set())
    try:
        assert fast(*batch).dtype == paddle.bfloat16
        assert settings._amp_level == core.AmpLevel.O1
    finally:
        core._set_amp_op_list(*lists)
