"""The operations of JAX's programs, one template a line. `_templates` explains the notation.

A template need not fit every array: the generator traces each step, and draws again if JAX rejects it.
"""

from tests.programs._templates import Recipe, Recipes

_ANY = range(7)
_SPATIAL = (3, 4, 5)

IMPORTS = """
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import lax


def weight(*shape):
    return np.zeros(shape, np.float32)


def channels_last(count):
    letters = "DHW"[-count:]
    return f"N{letters}C", f"{letters}IO", f"N{letters}C"


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.4, 0.4),))


@jax.custom_vjp
def centre_gradient(x):
    return jnp.tanh(x)


centre_gradient.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (g * x - g.mean(1, keepdims=True),))


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda primals, tangents: (jnp.round(primals[0]), tangents[0]))


@jax.custom_jvp
def running_sum(x):
    return jnp.cumsum(x, 1)


running_sum.defjvp(lambda primals, tangents: (running_sum(primals[0]), jnp.flip(tangents[0], 1) * primals[0]))
"""

MACROS = {
    "b": "{True|False}",
    "num": "{0.5|-1.5|2.0|0.3|-0.7|3.0}",
    "n": "{x}.shape[{d}]",
    "length": "{{n}|{n}|{a}.shape[{g}]}",
    "size": "{{length}|{length}|{length}|({length} + {1|2})|({length} // 2 + 1)|({length} * 2)"
    "|({length} % 3 + 1)|(({length} + 1) // 2)|-(-{length} // 3)}",
    "real": "{{size}|({size} / {2|3})|jnp.sqrt({size})|({size} * 0.3)|({size} - {size})|(1 / {size})|{x}[0].size}",
    "test": "{{size} {>|<|>=|==|!=} {1|2|3|4|5}|{size} % 2 == 0|{size} {>|<=} {size}}",
    "mask": "{({z} > {0.1|-0.4|0.7})|({z} < 0.3)|{flags}}",
    "slice": "{:|1:|:-1|::2|1::2|:2|-2:|1:-1|:1|-1:|1:3|2:|-3:-1|::3|::-1|-2::-2|:{n} // 2|{n} // 2:|:{size}|-{size}:}",
    "ramp": "jnp.arange({n}).reshape({column})",
    # Indices along axis d: a list with repeats, a list without, and one for each element of x.
    "ids": "{(jnp.arange({size}) * {1|2|3} % {n})|jnp.array([0, {n} - 1, 0])|{distinct}}",
    "distinct": "{jnp.arange({n})[::-1]|jnp.arange(0, {n}, 2)|np.array([0])|np.array([-1])}",
    "places": "{(jnp.cumsum({z} > 0, {d}) % {n})|jnp.argsort({z}, {d})|(({z} > 0.2) * ({n} - 1))}",
    "positive": "(jnp.abs({x}) + 0.5)",
    "unit": "(jax.nn.sigmoid({x}) * 0.9 + 0.05)",
    "hidden": "jnp.where({mask}, -jnp.inf, {x})",
    "axes": "{{d}|{d}|({d}, {e})|tuple(range(1, {rank}))}",
    "padding": "{'SAME'|'SAME'|'VALID'|{pairs}}",
    "widths": "[(0, 0)] * {p} + [({0|1|2|3}, {0|1|2|{size}|-{n} % 4})] + [(0, 0)] * {after}",
    "steps": "jnp.moveaxis({x}, {d}, 0)",
    "ones": "(1,) * {s}",
    # What stands in for y, z and like where no variable fits.
    "new_y": "jnp.cos({x} * 3){||.sum({d}, keepdims=True)|.sum()}",
    "new_z": "jnp.sin({x} * 2)",
    "new_like": "jnp.cos({x}[{before}{slice}])",
}

RECIPES = Recipes(ranks=range(2, 6))
_add = RECIPES.add

_add(
    "pointwise",
    """
    {x} {+|-|*} {{y}|{y}|{num}|{a}}
    {{y}|{num}} {/|//|%} {positive}
    jnp.{maximum|minimum|logaddexp|arctan2|hypot|copysign|fmod}({y}, {positive})
    jnp.{abs|negative|sign|square|floor|ceil|round|sin|cos|arctan|tanh|arcsinh|sinc|nan_to_num}({x})
    jnp.{exp|exp2|expm1|sinh|cosh|tan}(jnp.clip({x}, -1.2, 1.2))
    {jnp.{log|log2|log1p|sqrt|cbrt|reciprocal}|lax.{rsqrt|lgamma|digamma}}({positive})
    {jnp.{arcsin|arccos|arctanh}|lax.{erf|erfc|erf_inv}|jax.scipy.special.logit}({unit})
    {{x} ** {2|3}|{positive} ** {0.5|-1|-2|jnp.tanh({y})}|2 ** jnp.tanh({x})}
    jax.nn.{relu|relu6|leaky_relu|elu|selu|celu|gelu|silu|mish|hard_tanh|hard_swish|hard_sigmoid|softplus}({x})
    {jax.nn.{log_sigmoid|soft_sign|sigmoid|squareplus}({x})|jax.nn.gelu({x}, approximate=False)}
    {jnp.clip({x}, {-0.5|{y}}, 0.9)|lax.clamp(-0.5, {x}, 0.6)}
    jnp.where({mask}, {{x}|{num}}, {{y}|{num}})
    {x} {>|<|>=|<=|!=} {{y}|0.15}
    {jnp.{isnan|isfinite|signbit}({x})|({x} * 2).astype(jnp.int32)|{x}.astype(jnp.bfloat16).astype(jnp.float32) > 0}
    {x} * `weight({w})` + `weight({|1|{w}})`
    {jnp.abs|jnp.real|jnp.imag}(lax.complex({x}, {z} + 2) * 1j)
    """,
    ranks=_ANY,
)
_add("pointwise", "jnp.{triu|tril}({x}, {0|1|-1})", ranks=_SPATIAL)
_add(
    "integers",
    """
    {x} {+|*|//|%|&|^|<<} {1|2|3}
    {x} {+|*|==|<|//} {size}
    {{x}.astype(jnp.float32)|{x}.{sum|cumsum|max|argmax}({d})|jnp.flip({x}, {d})|{x} / {size}}
    jnp.{sort|argsort}({x}, {d}, descending={b})
    {`weight(5, {2|4})`[{x} % 5]|jnp.take(`weight(5, 3)`, {x} % 5, axis=0)}
    jax.nn.one_hot({x} % 3, {3|4})
    jax.vmap(lambda row: jnp.bincount(row.ravel() % 4, length=4))({x})
    jnp.take_along_axis({a}.reshape({a}.shape[0], -1), {x}.reshape({x}.shape[0], -1) % {a}[0].size, 1)
    """,
    kind="int",
)
_add(
    "integers",
    """
    {~{x}|{x} & {mask}|{x} ^ {mask}|jnp.logical_or({x}, {mask})}
    {{x}.{any|all|sum}({|{d}})|{x}.{cumsum|argmax}({d})|{x}.astype(jnp.float32)|{x} * {y}}
    """,
    kind="bool",
)
# Random numbers differ from the loop's, so these steps draw them in ways that leave one possible result.
_add(
    "noise",
    """
    {x} * (jax.random.{uniform|normal}(jax.random.key(0), {x}.shape) < 9)
    jnp.where(jax.random.bernoulli(jax.random.PRNGKey(1), 1.0, {x}.shape), {x}, 0.0)
    {x} + nn.Dropout(0.5{|, broadcast_dims=(1,)}).apply(dict(), {x} * 0, False, rngs=dict(dropout=jax.random.key(2)))
    {x} * jax.random.randint(jax.random.key(3), {x}.shape, 2, 3)
    """,
)
_add(
    "convolution",
    """
    lax.conv_general_dilated({x}, `weight(*{window}, {w}, {1|2|4})`, {strides}, {padding},
      dimension_numbers=channels_last({s}))
    lax.conv_general_dilated({x}, `weight(*{window}, {w}, 2)`, {{strides}|{ones}}, {{padding}|'SAME_LOWER'},
      rhs_dilation={dilations}, dimension_numbers=channels_last({s}))
    lax.conv_general_dilated({x}, `weight(*{window}, 1, {w} * {1|2})`, {strides}, {padding},
      dimension_numbers=channels_last({s}), feature_group_count={w})
    lax.conv_general_dilated({x}, `weight(*{window}, {w}, 2)`, {{strides}|{ones}}, {pairs}, {dilations},
      dimension_numbers=channels_last({s}))
    lax.conv({x}, `weight(2, {c}, *{window})`, {strides}, '{SAME|VALID}')
    lax.conv_transpose({x}, `weight(*{window}, {w}, 2)`, {strides}, {padding}{||, rhs_dilation={dilations}})
    lax.conv_transpose({x}, `weight(*{window}, 2, {w})`, {strides}, '{SAME|VALID}', transpose_kernel=True)
    nn.Conv(2, {window}, {1|1|2}, '{SAME|CIRCULAR|CAUSAL|REFLECT}').apply(
     dict(params=dict(kernel=`weight(*{window}, {w}, 2)`, bias=`weight(2)`)), {x})
    lax.conv_general_dilated_patches({x}, {window}, {strides}, {padding}, dimension_numbers=channels_last({s}))
    """,
    ranks=_SPATIAL,
)
_add("convolution", "jax.vmap(lambda row: jnp.convolve(row, `weight(3)`, '{same|full}'))({x})", ranks=(2,))
_add(
    "pooling",
    """
    nn.{max_pool|avg_pool}({x}, {window}, {strides}, {padding})
    nn.avg_pool({x}, {window}, {strides}, {padding}, count_include_pad=False)
    lax.reduce_window({x}, {-jnp.inf, lax.max|jnp.inf, lax.min|0.0, lax.add}, (1, *{window}, 1), (1, *{strides}, 1),
      '{SAME|VALID}')
    lax.reduce_window({x}, {-jnp.inf, lax.max|0.0, lax.add}, (1, 1, *{window}), (1, 1, *{strides}), '{SAME|VALID}')
    lax.reduce_window({x}, 0.0, lax.add, (1, *{window}, 1), (1, *{strides}, 1), ((0, 0), *{pairs}, (0, 0)),
      {base|window}_dilation=(1, *{dilations}, 1))
    {x}.{mean|max}({inner}, keepdims={b})
    """,
    ranks=_SPATIAL,
)
_add(
    "normalisation",
    """
    jax.nn.standardize({x}, {axes}, epsilon=0.01)
    ({x} - {x}.mean({d}, keepdims=True)) * lax.rsqrt({x}.var({d}, keepdims=True) + 0.01)
    {x} / jnp.linalg.norm({positive}, axis={d}, keepdims=True)
    nn.{LayerNorm(0.01)|InstanceNorm(0.01)|GroupNorm({1|2}, epsilon=0.01)}.apply(
     dict(params=dict(scale=`weight({w})`, bias=`weight({w})`)), {x})
    nn.RMSNorm(0.01).apply(dict(params=dict(scale=`weight({w})`)), {x})
    """,
)
_add(
    "batch_norm",
    """
    nn.BatchNorm(False, epsilon=0.01, use_fast_variance={b}).apply(dict(params=dict(scale=`weight({w})`,
      bias=`weight({w})`), batch_stats=dict(mean=np.zeros({w}), var=np.ones({w}))), {x}, mutable=True)[0]
    ({x} - {x}.mean((0, *{inner}))) / jnp.sqrt({x}.var((0, *{inner})) + 0.01) * `weight({w})`
    {x} - {x}.sum((0, *{inner}), keepdims=True) / math.prod({x}.shape[:-1]) * `weight({w})`
    {x} - {x}.reshape(-1, {w}).mean(0)
    """,
    pooled=True,
)
_add(
    "reductions",
    """
    {x}.{sum|mean|max|min}({axes}, keepdims={b})
    jnp.{nansum|nanmean|nanmax|ptp|var}({x}, {axes}, keepdims={b})
    {x}.{sum|mean|max|min|var|argmax}()
    {x}.{sum|max}({0|(0, {p})}, keepdims=True)
    jnp.tanh({x}).prod({d}, keepdims={b})
    {x}.{argmax|argmin}({d}, keepdims={b})
    {x}.{var|std}({axes}, ddof={0|1}, keepdims={b})
    {x}.{sum|mean}({d}, where={mask})
    {x}.max({d}, initial={0.0|-3.0}{|, where={mask}})
    jnp.linalg.norm({positive}, {1|2|3|jnp.inf}, {d}, keepdims={b})
    jnp.average({x}, {d}, weights={positive})
    jax.nn.{softmax|log_softmax|logsumexp}({x}, {axes})
    jax.nn.softmax({x}, {d}, where={mask})
    jnp.{cumsum({x}|cumprod(jnp.tanh({x})}, {d})
    lax.{cumsum|cummax|cummin|cumlogsumexp}({x}, {p}, reverse={b})
    jnp.{any|all|count_nonzero}({mask}, {axes})
    """,
)
_add(
    "sorting",
    """
    jnp.{sort|argsort}({x}, {d}, descending={b})
    lax.top_k(jnp.moveaxis({x}, {d}, -1), {1|2|{n}|({n} + 1) // 2|min(3, {n})})[{0|1}]
    lax.sort(({x}, {z}), {p}, num_keys={1|2})[1]
    jnp.{median({x}, {d})|quantile({x}, 0.3, {d})}
    """,
)
_add(
    "indexing",
    """
    {x}[{before}{ids}]
    jnp.take({x}, {ids}{| + 1| - 1}, {d}{|, mode='clip'|, mode='wrap'|, fill_value=0.5})
    jnp.take_along_axis({x}, {{places}|{places}[{before}:2]|{x}.argmax({d}, keepdims=True)}, {d})
    {x}[jnp.arange({x}.shape[0]), {z}.reshape(*{x}.shape[:2], -1).sum(2).argmax(1)]
    {x}.at[{before}{ids}].{add|max|min}({{num}|{y}.mean()})
    {x}.at[{before}{{distinct}|0|-1|{slice}}].{set|add|multiply}({num})
    {x}.at[{before}{1:|:-1}].{set|add}({z}[{before}{1:|:-1}])
    jnp.put_along_axis({x}, jnp.argsort({z}, {d}), {z}, {d}, inplace=False)
    jax.vmap(lambda row, keys: jax.ops.segment_sum(row, keys, 3))({x},
      {places}.reshape(*{x}.shape[:2], -1)[..., 0] % 3)
    lax.dynamic_slice_in_dim({x}, {0|1|-1|9|{n} // 2|{z}.argmax()}, {1|2|({n} + 1) // 2}, {p})
    lax.dynamic_update_slice_in_dim({x}, {z}[{before}:{1|2}], {0|1|9|{n} // 2|{z}.argmax()}, {p})
    jax.vmap(lambda row, place: row[place])({x}, {z}.reshape(*{x}.shape[:2], -1).sum(2).argmax(1))
    jnp.flip({x}, {axes})
    jnp.roll({x}, {1|-1|2|{size}}, {d})
    {x} + `weight(40)`[{:{n}|jnp.arange({n})|-{n}:}].reshape({column})
    """,
)
_add(
    "joining",
    """
    jnp.concatenate([{x}, {like}{||, {x}}], {d})
    jnp.concatenate([{x}.mean({d}, keepdims=True), {x}], {d})
    jnp.concatenate([{x}.reshape({x}.shape[0], -1), {a}.reshape({a}.shape[0], -1)], 1)
    jnp.concatenate([jnp.broadcast_to(`weight(1, 1, {w})`, ({x}.shape[0], 1, {w})), {x}], 1)
    jnp.stack([{x}, {z}], {{d}|-1})
    jnp.pad({x}, {widths}{|, constant_values={num}})
    jnp.pad({x}, {widths}, '{reflect|symmetric|edge|wrap}')
    jnp.pad({x}, {widths}, '{mean|maximum|linear_ramp}')
    lax.pad({x}, {num}, [(0, 0, 0)] * {p} + [({0|1|-1}, {0|2|-1}, {0|1|2})] + [(0, 0, 0)] * {after})
    jnp.diff({x}, axis={d}{||, prepend={like}|, n=2})
    jnp.{split({x}, {2|[1]|[{n} // 2]}, {d})|array_split({x}, 2, {d})}[{0|1}]
    jax.nn.glu({x}, {d})
    jnp.tile({x}, ({2|3}, *[1] * {after}))
    jnp.repeat({x}, {2|3}, {d})
    """,
)
_add(
    "resampling",
    """
    jax.image.resize({x}, ({x}.shape[0], *{spatial}, {x}.shape[-1]), '{nearest|linear|cubic}', antialias={b})
    jax.image.resize({x}, ({x}.shape[0], *[n * 2 for n in {x}.shape[1:-1]], {x}.shape[-1]), '{nearest|bilinear}')
    jax.image.resize({x}, (*{x}.shape[:2], *{spatial}), '{nearest|linear|lanczos3}')
    jax.image.resize({x}[:, ::2], {x}.shape, '{nearest|linear}') + {x}
    """,
    ranks=_SPATIAL,
)
_add(
    "products",
    """
    {x} @ `weight({w}{|, 2|, 4})`
    jnp.{dot|inner}({x}, `weight({w}, {w})`)
    jnp.einsum('b...i,b...i->b...', {x}, {z})
    jnp.tensordot({x}, `weight({c}, 2)`, (1, 0))
    jax.vmap(jnp.{vdot|outer})({x}, {z})
    """,
)
_add(
    "products",
    """
    {{x} @ {z}.mT|{x}.mT @ {z}|jnp.matmul({x}, {like}.swapaxes(-1, -2))}
    jnp.einsum('{...ij,...kj->...ik|...ij,...ik->...jk|b...,b...->b|...ij,...ji->...i}', {x}, {z})
    """,
    ranks=_SPATIAL,
)
_add(
    "sequences",
    """
    {v} = {memory}[:, :, None];;{v} = jax.nn.dot_product_attention({x}[:, :, None], {v}, {v}, is_causal={b})
    {v} = {memory};;{v} = jax.nn.softmax({x} @ {v}.mT / math.sqrt({w})) @ {v}
    jax.nn.softmax(jnp.where(jnp.tril(jnp.ones(({x}.shape[1],) * 2, bool)), {x} @ {z}.mT, {-1e9|-jnp.inf})) @ {x}
    nn.dot_product_attention(*[{x}[:, :, None]] * 3, mask=nn.make_causal_mask({x}[..., 0]))
    {v} = lax.scan(lambda h, step: (jnp.tanh(h @ `weight(2, 2)` + step @ `weight({w}, 2)`),) * 2,
      jnp.zeros(({x}.shape[0], 2)), {x}.swapaxes(0, 1), reverse={b}){[0]|[1].swapaxes(0, 1)}
    jax.vmap(lambda row: lax.scan(lambda h, step: (jnp.tanh(h + step), h * step), `weight({w})`, row)[{0|1}])({x})
    lax.associative_scan(jnp.{add|maximum}, {x}, reverse={b}, axis=1)
    """,
    ranks=(3,),
)
_add(
    "losses",
    """
    jnp.mean({({x} - {z}) ** 2|jnp.abs({x} - {z})|jax.nn.softplus({x}) - {x} * {mask}})
    -jnp.take_along_axis(jax.nn.log_softmax({x}), {z}.argmax(-1, keepdims=True), -1).{mean|sum}()
    ({x} * {mask}).sum() / jnp.maximum({mask}.sum(), 1)
    ({x} ** 2).sum() / {x}.size
    """,
)
_add(
    "creation",
    """
    jnp.{zeros_like({x})|ones_like({x})|full_like({x}, {num})|ones({x}.shape)|full(({x}.shape[0], {size}, 2), {num})}
    {x} + {ramp}
    {x} * jnp.sin({ramp} / {size})
    {x} + jnp.linspace({0|-1}, 1, {n}, endpoint={b}).reshape({column})
    {x}.reshape({x}.shape[0], -1)[:, :1, None] * jnp.{eye|tri}({size}, {size})
    {x}.reshape({x}.shape[0], -1)[:, :1, None] + jnp.meshgrid(jnp.arange({size}), jnp.arange({size}))[{0|1}]
    {x}.reshape({x}.shape[0], -1)[:, :1] + jnp.arange({{size}|1, {size} + 1|0, {size}, 2|{size}, 0, -1})
    """,
)
_add(
    "shapes",
    """
    {x}[{index}]
    {x}[{index}]
    {x}[{before}{slice}]
    {x}[{before}{0|-1|1|{n} // 2|{n} - 1}]
    lax.slice_in_dim({x}, {0|1}, {None|-1|{n}}, {1|2}, {p})
    {jnp.{swapaxes|moveaxis}({x}, {d}, {e})|{x}.transpose({permutation})}
    {jnp.expand_dims({x}, {p})|{x}[..., None]|jnp.squeeze({x}[{before}:1], {d})}
    {x}.reshape({x}.shape[0], {-1|-1, {x}.shape[-1]|{n}, -1|-1, {n}|-1, 2|2, -1})
    {x}.reshape(*{x}.shape[:{p}], {-1, 2|2, -1|1, -1|{n} // 2, 2}, *{x}.shape[{p} + 1:])
    {x}.reshape(*{x}.shape[:{p}], -1, *{x}.shape[{p} + 2:])
    jnp.cumsum({x}.reshape({x}.shape[0], -1), 1).reshape({x}.shape)
    {x}.swapaxes({d}, {e}).reshape({x}.shape)
    ({x}.reshape(-1, {w}) @ `weight({w}, 2)`).reshape(*{x}.shape[:-1], 2)
    jnp.cumsum({x}.reshape(-1, *{x}.shape[2:]), -1).reshape({x}.shape) if {rank} > 2 else {x}
    jnp.pad({x}, [(0, 0), (0, -{x}.shape[1] % 3)] + [(0, 0)] * ({rank} - 2)).reshape(
     {x}.shape[0], -1, 3, *{x}.shape[2:])
    jnp.broadcast_to({x}[..., None], (*{x}.shape, {2|{size}}))
    jnp.broadcast_to({x}[{before}:1], {x}.shape)
    jnp.diagonal({x}, {0|1}, {d}, {e})
    jnp.tanh({x}[0]).cumsum(0)[None]
    """,
)
_add("shapes", "{{steps}|{x}[0]|{x}.ravel()|{x}.reshape(-1, {x}.shape[-1])|{x}.T|{x}[None]}", final=True)
_add(
    "sizes",
    """
    {x} {+|-|*} {real}
    {x}.sum({d}) / {n}
    {x} / {jnp.sqrt({size})|jnp.float32({size})|jnp.log({size} + 1.0)}
    {x} / {math.sqrt({size})|{size} ** 0.5|float({size})}
    jnp.where({ramp} {>=|<} {size}, {num}, {x})
    {x}[{before}:{max|min}({size}, {2|3|{size}})]
    {x} * jnp.array({x}.shape[1:]).{sum|prod|max}()
    {x} * 2 if {test} else {{x}|jnp.cos({x})|jnp.flip({x}, {d})}
    """,
)
_add(
    "control",
    """
    lax.cond({{y}.sum() > 0|{mask}.any()|jnp.asarray({size}) > 3}, jnp.tanh, lambda t: t{ - 1|.cumsum({d})}, {x})
    lax.cond(`weight()` > 0, lambda t: t.max({d}), lambda t: t.mean({d}), {x})
    lax.switch({mask}.sum() % 3, [jnp.sin, lambda t: jnp.flip(t, {d}), lambda t: t * `weight()`], {x})
    lax.cond({x}.min() > -1, lambda t: jnp.sqrt(t + 1), lambda t: t * 2, {x})
    lax.fori_loop(0, 3, lambda i, t: jnp.tanh(t + t.mean({d}, keepdims=True) * i), {x})
    lax.fori_loop(0, {n}, lambda i, t: t * 0.5 + jnp.take({x}, i, {d}), {x}.sum({d}))
    lax.while_loop(lambda t: jnp.abs(t).sum() > 2, lambda t: t * 0.5, jnp.tanh(lax.stop_gradient({x})))
    lax.scan(lambda t, w: (jnp.tanh(t * w + t.mean({d}, keepdims=True)), None), {x}, `weight(3)`)[0]
    lax.scan(lambda h, step: (h * 0.5 + step, h), jnp.zeros_like({steps}[0]), {steps}, reverse={b})[0]
    jnp.moveaxis(lax.scan(lambda h, step: (h + 1, step * h), 1.0, {steps}, reverse={b}, unroll={1|2})[1], 0, {d})
    jnp.moveaxis(lax.map(jnp.tanh, {steps}), 0, {d})
    lax.map(lambda row: row - row.mean(), {x})
    jax.vmap(lambda row: {row / (row ** 2 + 1).sum()|jax.nn.softmax(row, 0)|row[::-1] * row.shape[0]})({x})
    jax.jit(lambda t: t - t.mean({d}, keepdims=True))({x})
    """,
)
_add(
    "gradients",
    """
    {x} * lax.stop_gradient({{y}|{x}.max({d}, keepdims=True)})
    {clip_gradient|straight_through}({x})
    centre_gradient({x})
    running_sum({x})
    jax.checkpoint(lambda t: jnp.sin(t) * t.mean({d}, keepdims=True))({x})
    jax.grad(lambda t: jnp.sin({t.mean({d})|t.cumsum({d})|t[{before}{slice}]|t.max({d})}).sum())({x})
    jax.jvp(lambda t: jax.nn.softmax(t, {d}), ({x},), ({z},))[1]
    """,
)
_add(
    "infinities",
    """
    {hidden}.{max|argmax}({d}){| > 0}
    {jnp.exp|jax.nn.sigmoid|jax.nn.relu}({{hidden}|jnp.sort({hidden}, {d})|lax.cummax({hidden}, {p})})
    jax.nn.{softmax|logsumexp}(jnp.where({ramp} {> 1|% 2 == 1}, -jnp.inf, {x}), {d})
    jax.nn.{softmax|logsumexp}(jnp.pad({x}, {widths}, constant_values=-jnp.inf), {d})
    jnp.where({mask}, jnp.inf, {x}).argmin({d})
    jnp.argsort({{hidden}|-{hidden}|jnp.where({mask}, jnp.nan, {x})}, {d}, descending={b})
    """,
)
_add(
    "unusual",
    """
    jnp.fft.{fft|ifft|rfft}({x}, axis={d}).{real|imag}
    jnp.fft.irfft(jnp.fft.rfft({x}, axis={d}) * 2, {n}, {d})
    jnp.{rot90({x}, 1, ({d}, {e}))|trapezoid({x}, axis={d})|gradient({x}, axis={d})}
    jnp.{searchsorted(jnp.array([-0.45, 0.35]), {x})|interp({x}, jnp.arange(3.0), `weight(3)`)}
    jnp.linalg.{inv|cholesky}({x}[..., None] * {x}[..., None, :] * 0.1 + jnp.eye({x}.shape[-1]))
    """,
)

# Steps that make an array for a recipe that no live variable suits, by the kind that it needs.
ADAPTERS = {
    "int": Recipe("{{places}|{mask} * 3|(jnp.clip({x}, -3, 3) * 2).astype(jnp.int32)}"),
    "bool": Recipe("{x} {>|<} {0.1|{y}}"),
    "float": Recipe(
        "{x}{.reshape({x}.shape[0], -1, {x}.shape[-1])|.swapaxes(1, -1)|[..., None] * jnp.arange(1.0, 3)}",
        ranks=range(2, 6),
    ),
}
