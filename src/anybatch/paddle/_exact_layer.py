"""`exact`, and the layer that it returns.

Trainers reach into a model for its parameters, its mode and its attributes, and test its class. So `ExactLayer` owns
nothing but the call, and passes all else on to the model.
"""

import copy
from collections.abc import Callable
from functools import lru_cache
from typing import Any, SupportsIndex

import paddle
from paddle.nn import Layer

from anybatch._backends import PADDLE_HAS_PIR
from anybatch._core import Tree, owner_of
from anybatch._exact import traced

# The hooks around a call are the wrapper's. All else is the model's own at every moment.
_HOOK_ATTRIBUTES = ("_forward_pre_hooks", "_forward_post_hooks")
_CHAINED = ("train", "eval", "to", "astype", "float", "float16", "bfloat16", "apply")
_FORWARDED = ("state_dict", "set_state_dict", "set_dict", "load_dict", "parameters", "named_parameters")
_CONTAINER_METHODS = ("__getitem__", "__setitem__", "__delitem__", "__len__", "__iter__", "__contains__")


def exact(model: Callable[..., Tree], *, strict: bool = False, with_sizes: bool = False) -> "ExactLayer":
    """Make a model give each sample of a padded batch the result that it would give that sample alone.

    Call the result with the model's arguments and then `sizes`. Each tensor is `[B, ...]`, padded at the end of
    its axes with anything, and its sizes are `[B, ndim]`: the shape of each sample before padding. For several
    inputs give a tuple of sizes, or the mapping that `Collate` makes. The outputs are padded with zeros.
    A row whose sizes are all 0 is a filler. If samples can be empty, pass `real_rows` too: the batch's `real`
    flags, or True if no row is a filler.

    In training, BatchNorm takes its statistics over the real elements of the whole batch, and dropout draws
    other random numbers than a loop would. It needs Paddle 3.

    Args:
        model: A layer or a function of tensors. It is not changed, and the result has its attributes.
        strict: Raise where the model would run one sample at a time, rather than warn.
        with_sizes: Return `(outputs, sizes)`, where `sizes` maps each output's path to its samples' shapes.

    Returns:
        An `ExactLayer`. Make it once and keep it, because its first call traces the model.

    Examples:
        >>> import paddle
        >>> from anybatch.paddle import exact
        >>> model = paddle.nn.Sequential(paddle.nn.Conv1D(1, 4, 3, padding=1), paddle.nn.AdaptiveAvgPool1D(1))
        >>> batch, sizes = paddle.randn([2, 1, 9]), [(1, 9), (1, 4)]
        >>> outputs = exact(model)(batch, sizes)
        >>> bool(paddle.allclose(outputs[1:], model(batch[1:, :, :4]), atol=1e-6))
        True
    """
    if not PADDLE_HAS_PIR:
        raise RuntimeError(
            f"exact needs Paddle 3, and this is Paddle {paddle.__version__}. Upgrade it:\n"
            '  pip install "paddlepaddle>=3"\n'
            "or use anybatch.paddle.predict(model, samples), which batches samples of equal shapes here."
        )
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"exact takes a model, such as a paddle.nn.Layer; got {model!r:.80}.")
    if isinstance(model, paddle.DataParallel):
        raise TypeError("DataParallel must see each call. Use paddle.DataParallel(exact(model)).")
    return _wrap(unwrapped(model), strict, with_sizes)


def unwrapped(model: Callable[..., Tree]) -> Callable[..., Tree]:
    """The model inside the result of `exact`, or else the model itself."""
    return model._exact_model if isinstance(model, ExactLayer) else model


def is_strict(model: object) -> bool:
    return isinstance(model, ExactLayer) and model._exact_driver.strict


def driver_for(
    model: Callable[..., Tree], *, strict: bool, with_sizes: bool = False, pools: bool = True
) -> traced.TracedExact:
    # Paddle 2.6 cannot import this.
    from anybatch.paddle._exact import PaddleReader

    return traced.TracedExact(PaddleReader(model), strict=strict, with_sizes=with_sizes, pools=pools)


class ExactLayer(Layer):  # type: ignore[misc]
    """What `anybatch.paddle.exact` returns: a model that takes a padded batch and its sizes.

    Call it with the model's arguments and then `sizes`, or use `per_sample` for unpadded results. Apart from that it is
    the model. It has the model's parameters, `state_dict` keys, mode, attributes and methods, and passes `isinstance`
    for the model's class. Forward hooks that are registered on it run once for the whole batch. A copy or a pickle of
    it holds the model and the options, and traces again.

    Attributes:
        fallbacks: Why samples of the last call did not run as one batch. It is empty if they all did.
    """

    _exact_model: Callable[..., Tree]
    _exact_layer: Layer
    _exact_driver: traced.TracedExact

    def __init__(self, model: Callable[..., Tree], strict: bool, with_sizes: bool) -> None:
        layer = model
        if not isinstance(model, Layer):
            owner = owner_of(model)
            layer = owner if isinstance(owner, Layer) else Layer()
        empty_hooks = {}
        for name, value in vars(layer).items():
            if name.startswith(_HOOK_ATTRIBUTES):
                empty_hooks[name] = type(value)()
        driver = driver_for(model, strict=strict, with_sizes=with_sizes)
        self.__dict__.update(
            empty_hooks, _built=True, _exact_model=model, _exact_layer=layer, _exact_driver=driver
        )

    @property
    def fallbacks(self) -> tuple[str, ...]:
        """Why samples of the last call did not run as one batch."""
        return tuple(self._exact_driver.fallbacks)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._exact_layer)

    def forward(self, *args: object, **kwargs: object) -> Tree:
        """The model's usual output for the batch."""
        _require_eager()
        driver = self._exact_driver
        outputs = driver.run(args, kwargs)
        if driver.with_sizes:
            return outputs.whole(), outputs.sizes(driver.reader.kernels)
        return outputs.whole()

    def per_sample(self, *args: object, **kwargs: object) -> list[Tree]:
        """For the same arguments, a list of what the model returns for each sample as a batch of one."""
        _require_eager()
        return self._exact_driver.per_sample(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if "_exact_layer" not in vars(self):
            raise AttributeError(name)
        return getattr(self._exact_layer, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "forward" or name in vars(self):
            self.__dict__[name] = value
        else:
            setattr(self._exact_layer, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            del self.__dict__[name]
        else:
            delattr(self._exact_layer, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(self._exact_layer), "fallbacks", "per_sample"})

    def __repr__(self) -> str:
        return f"exact({self._exact_model!r})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return _wrap, (self._exact_model, self._exact_driver.strict, self._exact_driver.with_sizes)

    def __deepcopy__(self, memo: dict[int, object]) -> "ExactLayer":
        driver = self._exact_driver
        return _wrap(copy.deepcopy(self._exact_model, memo), driver.strict, driver.with_sizes)


def _require_eager() -> None:
    if not paddle.in_dynamic_mode():
        raise RuntimeError(
            "exact runs only in dynamic mode: not under to_static, enable_static or another exact."
        )


def _forwarding_method(name: str, *, is_chained: bool = False) -> Callable[..., Tree]:
    def method(self: ExactLayer, /, *args: object, **kwargs: object) -> Tree:
        result = getattr(self._exact_layer, name)(*args, **kwargs)
        return self if is_chained else result

    method.__name__ = name
    return method


for _name in (*_CHAINED, *_FORWARDED):
    setattr(ExactLayer, _name, _forwarding_method(_name, is_chained=_name in _CHAINED))


def _wrap(model: Callable[..., Tree], strict: bool, with_sizes: bool) -> ExactLayer:
    """Stored pickles name this function, so it must keep its name, its module and its parameters."""
    kind: type = type(model) if isinstance(model, Layer) else Layer
    wrapper: ExactLayer = _wrapper_type(kind)(model, strict, with_sizes)
    return wrapper


@lru_cache(maxsize=256)
def _wrapper_type(kind: type) -> type:
    """`ExactLayer` with the model's container methods, which Python looks up on the class."""
    methods = {name: _forwarding_method(name) for name in _CONTAINER_METHODS if hasattr(kind, name)}
    return type("ExactLayer", (ExactLayer,), methods)
