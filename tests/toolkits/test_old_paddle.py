"""What the toolkits' code takes for granted holds for it under `ab.patch`, and for no other code."""

import numpy as np
import paddle
import pytest
from paddle.static.quantization import PostTrainingQuantization
from ppdet.data.transform import batch_operators

import anybatch as ab


def evaluated(source, module):
    """The value of an expression in a module of this name."""
    names = {"__name__": module, "paddle": paddle, "np": batch_operators.np}
    names |= {
        "one": paddle.to_tensor(1.5),
        "floats": paddle.to_tensor([2.0, 0.5]),
        "ints": paddle.to_tensor([3, 4]),
    }
    return np.array(eval(source, names)).tolist()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("(one.numpy() + one.numpy())[0]", 3.0),
        ("b'anybatch' in __import__('pickle').dumps(one.numpy())", False),
        ("paddle.concat([one, floats])", [1.5, 2.0, 0.5]),
        ("floats * ints", [6.0, 2.0]),
        ("ints / paddle.to_tensor([2.0, 8.0])", [1.5, 0.5]),
        ("paddle.nn.functional.one_hot(ints * paddle.to_tensor([0.0, 1.0]), 5).argmax(1)", [0, 4]),
        ("[int(ints[:1]), float(floats[:1]), list(range(9))[ints[1:]]]", [3, 2.0, 4]),
        ("paddle._C_ops.argsort(floats, 'axis', 0, 'descending', False)[1]", [1, 0]),
        ("np.reshape(np.ones(2, np.int), newshape=[2, 1]).astype(np.float)", [[1.0], [1.0]]),
        ("np.float_(1) / np.Inf", 0.0),
    ],
)
def test_the_toolkits_get_what_paddle_2_gave(source, expected):
    with ab.patch():
        assert evaluated(source, "ppdet.modeling") == expected


@pytest.mark.parametrize("source", ["one.numpy()[0]", "paddle.concat([one, floats])", "int(ints)"])
def test_a_programs_own_mistakes_still_raise(source):
    with ab.patch(), pytest.raises((IndexError, ValueError, TypeError, AssertionError)):
        evaluated(source, "__main__")


def test_quantisation_takes_a_generator_function(tmp_path):
    def batches():
        yield {"image": np.ones((1, 3, 8, 8), "float32")}

    with ab.patch():
        executor = paddle.static.Executor(paddle.CPUPlace())
        assert PostTrainingQuantization(executor, str(tmp_path), data_loader=batches)._data_loader is batches


def test_undoing_leaves_paddle_and_the_toolkit_as_they_were():
    owners = (paddle, paddle.Tensor, paddle.io.DataLoader, paddle.nn.functional, batch_operators)
    before = [dict(vars(owner)) for owner in owners]
    with ab.patch():
        assert [dict(vars(owner)) for owner in owners] != before
    assert [dict(vars(owner)) for owner in owners] == before
