"""The operations of TensorFlow's programs, one template a line. `_templates` explains the notation.

A template need not fit every tensor: the generator runs each step, and draws again if TensorFlow rejects it.
"""

from tests.programs._templates import Recipe, Recipes

_ANY = range(7)
_SPATIAL = (3, 4, 5)

IMPORTS = """
import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

# In a step, `v1` is a variable.
old_image = tf.compat.v1.image


def weight(*shape):
    return tf.Variable(np.zeros(shape, np.float32))


def real(x):
    return tf.cast(x, tf.float32)


def whole(x):
    return tf.cast(x, tf.int32)


@tf.custom_gradient
def clip_gradient(x):
    return tf.identity(x), lambda g: tf.clip_by_value(tf.convert_to_tensor(g), -0.4, 0.4)


@tf.custom_gradient
def centre_gradient(x):
    return tf.tanh(x), lambda g: tf.convert_to_tensor(g) * x - tf.reduce_mean(g, 1, keepdims=True)
"""

MACROS = {
    "b": "{True|False}",
    "num": "{0.5|-1.5|2.0|0.3|-0.7|3.0}",
    "shape": "tf.shape({x})",
    "rows": "tf.shape({x})[0]",
    "n": "{tf.shape({x})[{d}]|tf.shape({x})[{d}]|ops.shape({x})[{d}]}",
    "length": "{{n}|{n}|tf.shape({a})[{g}]}",
    "size": "{{length}|{length}|{length}|({length} + {1|2})|({length} // 2 + 1)|({length} * 2)"
    "|({length} % 3 + 1)|(({length} + 1) // 2)|whole(tf.math.ceil({length} / 3))}",
    "real": "{real({size})|real({size} / {2|3})|tf.sqrt(real({size}))|real({size} - {size})|real(tf.size({x}[0]))}",
    "test": "{{size} {>|<|>=|==|!=} {1|2|3|4|5}|{size} % 2 == 0|{size} {>|<=} {size}}",
    "mask": "{({z} > {0.1|-0.4|0.7})|({z} < 0.3)|{flags}}",
    "slice": "{:|1:|:-1|::2|1::2|:2|-2:|1:-1|:1|-1:|1:3|2:|-3:-1|::3|::-1|-2::-2|:{n} // 2|{n} // 2:|:{size}|-{size}:}",
    "ramp": "tf.reshape(tf.range({n}), [{column}])",
    # Indices along axis d: a list with repeats, and one for each element of x.
    "ids": "{(tf.range({size}) * {1|2|3} % {n})|tf.stack([0, {n} - 1, 0])|tf.range({n})[::-1]|tf.range(0, {n}, 2)|[0]}",
    "places": "{(tf.cumsum(whole({z} > 0), {d}) % {n})|tf.argsort({z}, {d}, stable=True)"
    "|(whole({z} > 0.2) * ({n} - 1))}",
    "positive": "(tf.abs({x}) + 0.5)",
    "unit": "(tf.sigmoid({x}) * 0.9 + 0.05)",
    "hidden": "tf.where({mask}, -np.inf, {x})",
    "axes": "{{d}|{d}|[{d}, {e}]|list(range(1, {rank}))}",
    "padding": "'{same|same|valid}'",
    "PADDING": "'{SAME|SAME|VALID}'",
    "widths": "[[0, 0]] * {p} + [[{0|1|2}, {0|1|2|{size}|-{n} % 4}]] + [[0, 0]] * {after}",
    "steps": "ops.moveaxis({x}, {d}, 0)",
    "flat": "tf.reshape({x}, [{rows}, -1])",
    # What stands in for y, z and like where no variable fits.
    "new_y": "{tf.cos({x} * 3)|tf.cos({x} * 3)|tf.reduce_sum(tf.cos({x} * 3){, {d}, keepdims=True|})}",
    "new_z": "tf.sin({x} * 2)",
    "new_like": "tf.cos({x}[{before}{slice}])",
}

RECIPES = Recipes(ranks=range(2, 6))
_add = RECIPES.add

_add(
    "pointwise",
    """
    {x} {+|-|*} {{y}|{y}|{num}|{a}}
    {{y}|{num}} {/|//|%} {positive}
    tf.math.{maximum|minimum|atan2|squared_difference|divide_no_nan|multiply_no_nan|xlogy|xdivy}({y}, {positive})
    tf.math.{abs|negative|sign|square|floor|ceil|round|sin|cos|atan|tanh|asinh|erf|erfc|sigmoid|log_sigmoid}({x})
    tf.math.{exp|expm1|sinh|cosh|tan}(tf.clip_by_value({x}, -1.2, 1.2))
    tf.math.{log|log1p|sqrt|rsqrt|reciprocal|lgamma|digamma}({positive})
    tf.math.{asin|acos|atanh|erfinv}({unit})
    {{x} ** {2|3}|{positive} ** {0.5|-1|tf.tanh({y})}|2.0 ** tf.tanh({x})}
    tf.nn.{relu|relu6|leaky_relu|elu|selu|gelu|silu|softplus|softsign}({x})
    keras.activations.{hard_sigmoid|hard_silu|mish|gelu|celu|hard_tanh}({x})
    `layers.{ReLU(1.0, 0.1)|LeakyReLU()|Rescaling(0.5, 1.0)|PReLU(shared_axes={inner})}`({x})
    tf.clip_by_value({x}, -0.5, 0.6)
    tf.where({mask}, {{x}|{num}}, {{y}|{num}})
    tf.add_n([{x}, {z}, {x}])
    `layers.{Add|Multiply|Maximum|Average}()`([{x}, {z}])
    {x} {>|<|>=|<=|!=} {{y}|0.15}
    {tf.math.{is_nan|is_finite}({x})|whole({x} * 2)|real(tf.cast({x}, tf.float64) * 2)}
    {x} * `weight({w})` + `weight({|1|{w}})`
    tf.nn.bias_add({x}, `weight({w})`)
    """,
    ranks=_ANY,
)
_add(
    "pointwise", "{tf.linalg.band_part({x}, {-1|0|1}, {-1|0|1})|ops.{tril|triu}({x}, {0|1})}", ranks=_SPATIAL
)
_add(
    "integers",
    """
    {x} {+|*|//|%} {1|2|3}
    whole({x}) {+|*|==|<|//} {size}
    {real({x})|tf.{reduce_sum|cumsum|reduce_max|argmax}({x}, {d})|tf.reverse({x}, [{d}])}
    tf.{sort({x}, {d})|argsort({x}, {d}, stable=True)}
    {`layers.Embedding(5, {2|4})`|(lambda ids: tf.nn.embedding_lookup(`weight(5, 3)`, ids))}({x} % 5)
    tf.gather(`weight(5, 2)`, {x} % 5)
    tf.one_hot({x} % 3, {3|4}{||, axis=1})
    tf.sequence_mask({x} % 4, {3|{size}})
    """,
    kind="int",
)
_add(
    "integers",
    """
    {~{x}|{x} & {mask}|{x} ^ {mask}|tf.logical_or({x}, {mask})}
    {tf.math.{reduce_any|reduce_all|count_nonzero}({x}{|, {d}})|real({x})|real({x}) * {y}}
    """,
    kind="bool",
)
# Random numbers differ from the loop's, so these steps draw them in ways that leave one possible result.
_add(
    "noise",
    """
    {x} * real(tf.random.{uniform|normal}({shape}) < 9)
    {x} + tf.nn.dropout({x} * 0, 0.5)
    {x} + `layers.{Dropout(0.5)|SpatialDropout{s}D(0.5)|GaussianDropout(0.5)}`({x} * 0, training={b})
    {x} * real(tf.random.stateless_uniform({shape}, [1, 2], 2, 3, tf.int32))
    """,
)
_add(
    "convolution",
    """
    `layers.Conv{s}D({1|2|4}, {window}, {strides}, {padding}, use_bias={b})`({x})
    `layers.Conv{s}D(2, {window}, 1, {{padding}|'causal'}, dilation_rate={dilations})`({x})
    `layers.Conv{s}D({w} * {1|2}, {window}, {1|2}, {padding}, groups={2|{w}})`({x})
    `layers.Conv{s}DTranspose(2, {window}, {strides}, {padding})`({x})
    `layers.Conv{s}DTranspose(2, {window}, 2, {padding}, output_padding={0|1})`({x})
    tf.nn.convolution({x}, `weight(*{window}, {w}, 2)`, {{strides}, {PADDING}|1, {PADDING}, dilations={dilations}})
    """,
    ranks=_SPATIAL,
)
_add(
    "convolution",
    """
    `layers.DepthwiseConv{s}D({window}, {1|2}, {padding}, {1|2})`({x})
    `layers.{DepthwiseConv{s}D(|SeparableConv{s}D(2, }{window}, 1, {padding}, dilation_rate={1|2})`({x})
    `layers.SeparableConv{s}D(2, {window}, {1|2}, {padding})`({x})
    """,
    ranks=(3, 4),
)
_add(
    "convolution",
    """
    tf.nn.conv2d({x}, `weight(*{window}, {w}, 2)`, {strides}, [[0, 0], *map(list, {pairs}), [0, 0]])
    tf.nn.atrous_conv2d({x}, `weight(3, 3, {w}, 2)`, 2, {PADDING})
    tf.nn.conv2d_transpose({x}, `weight(3, 3, 2, {w})`, [{rows}, {shape}[1] * 2, {shape}[2] * 2 - {0|1}, 2], 2, 'SAME')
    tf.image.extract_patches({x}, [1, *{window}, 1], [1, *{strides}, 1], [1, 1, 1, 1], {PADDING})
    """,
    ranks=(4,),
)
_add(
    "pooling",
    """
    `layers.{Max|Average}Pooling{s}D({window}, {strides}, {padding})`({x})
    `layers.{Max|Average}Pooling{s}D(2)`({x})
    tf.nn.{max_pool|avg_pool}({x}, {window}, {strides}, {PADDING})
    tf.nn.pool({x}, {window}, '{MAX|AVG}', padding='VALID', dilations={dilations})
    `layers.Global{Max|Average}Pooling{s}D(keepdims={b})`({x})
    """,
    ranks=_SPATIAL,
)
_add("pooling", "tf.nn.max_pool2d({x}, 3, {1|2}, [[0, 0], *map(list, {pairs}), [0, 0]])", ranks=(4,))
_add(
    "normalisation",
    """
    `layers.{LayerNormalization(epsilon=0.01)|RMSNormalization(epsilon=0.01)|BatchNormalization()}`({x}) * `weight({w})`
    `layers.GroupNormalization({1|2|{w}}, epsilon=0.01)`({x}) * `weight({w})`
    {v} = tf.nn.moments({x}, [{d}], keepdims=True);;{v} = tf.nn.batch_normalization({x}, *{v}, None, None, 0.01)
    {tf.math.l2_normalize({positive}, {axes})|`layers.UnitNormalization({d})`({positive})}
    """,
)
_add(
    "normalisation",
    """
    tf.nn.local_response_normalization({x}, 1)
    tf.image.per_image_standardization({x})
    """,
    ranks=(4,),
)
_add(
    "batch_norm",
    """
    `layers.BatchNormalization(-1, {0.5|0.9}, 0.01, scale={b})`({x}, training=True)[..., :{w}]
    `layers.BatchNormalization(epsilon=0.01)`({x}, training=True)[..., :{w}]
    tf.nn.batch_normalization({x}, *tf.nn.moments({x}, [0, *{inner}]), `weight({w})`, None, 0.01)
    {x} - tf.reduce_mean({{x}, [0, *{inner}]|tf.reshape({x}, [-1, {w}]), 0}) * `weight({w})`
    """,
    pooled=True,
)
_add(
    "reductions",
    """
    tf.reduce_{sum|mean|max|min|logsumexp}({x}, {axes}, keepdims={b})
    tf.reduce_{sum|mean|max|min}({x})
    tf.reduce_{sum|max}({x}, {0|[0, {p}]}, keepdims=True)
    tf.reduce_prod(tf.tanh({x}), {d}, keepdims={b})
    tf.{argmax|argmin}({x}, {d}{|, tf.int32})
    tf.math.reduce_{variance|std}({x}, {axes}, keepdims={b})
    tf.norm({positive}, {1|2|3|np.inf}, {d}, keepdims={b})
    tf.nn.{softmax|log_softmax}({x}, {d})
    `layers.Softmax({d})`({x}{|, mask={mask}})
    tf.math.{cumsum({x}|cumprod({unit}|cumulative_logsumexp({x}}, {d}, exclusive={b}, reverse={b})
    tf.math.{reduce_any|reduce_all|count_nonzero}({mask}, {axes})
    """,
)
_add(
    "sorting",
    """
    tf.sort({x}, {d}, '{ASCENDING|DESCENDING}')
    tf.argsort({x}, {d}, '{ASCENDING|DESCENDING}', stable=True)
    tf.math.top_k(ops.moveaxis({x}, {d}, -1), {1|2|{n}|({n} + 1) // 2|tf.minimum(3, {n})})[{0|1}]
    """,
)
_add(
    "indexing",
    """
    tf.gather({x}, {ids}, axis={d})
    tf.gather({x}, {{places}|{places}[{before}:2]}[(slice(None),) * ({p} + 1) + (0,) * {after}],
      axis={p}, batch_dims={p})
    tf.gather({x}, tf.argmax({flat}, 1, tf.int32) % {shape}[1], axis=1, batch_dims=1)
    ops.take_along_axis({x}, {places}, {d})
    tf.gather_nd({x}, tf.stack([tf.range({rows}), tf.argmax({flat}, 1, tf.int32) % {shape}[1]], 1))
    tf.gather_nd({x}, tf.math.top_k({flat}, 1)[1][..., None] % {shape}[1], batch_dims=1)
    tf.tensor_scatter_nd_{add|update}({x}, tf.stack([tf.range({rows}), tf.fill([{rows}], {shape}[1] - 1)], 1),
      {z}[:, 0])
    ops.moveaxis(tf.math.unsorted_segment_{sum|mean}({steps}, tf.range({n}) % 2, 2), 0, {d})
    tf.reverse({x}, [{d}{|, {e}}])
    tf.reverse_sequence({x}, tf.fill([{rows}], {{n}|{n} // 2}), {p})
    tf.roll({x}, {1|-1|2|{size}}, {d})
    {x} + tf.reshape({`weight(40)`[:{n}]|`layers.Embedding(40, 1)`(tf.range({n}))}, [{column}])
    """,
)
_add(
    "joining",
    """
    tf.concat([{x}, {like}{||, {x}}], {d})
    `layers.Concatenate({d})`([tf.reduce_mean({x}, {d}, keepdims=True), {x}])
    tf.concat([{flat}, tf.reshape({a}, [tf.shape({a})[0], -1])], 1)
    tf.concat([{tf.tile(`weight(1, 1, {w})`, [{rows}, 1, 1])|tf.broadcast_to(`weight({w})`, [{rows}, 1, {w}])}, {x}], 1)
    tf.stack([{x}, {z}], {{d}|-1})
    tf.pad({x}, {widths}{|, constant_values={num}})
    tf.pad({x}, {widths}, '{REFLECT|SYMMETRIC}')
    `layers.{ZeroPadding|Cropping}{s}D({1|{pairs}})`({x})
    {tf.split({x}, {2|[1, -1]|[{n} // 2, {n} - {n} // 2]}, {d})|tf.unstack({x}, {w}, -1)}[{0|-1}]
    tf.tile({x}, [1] * {p} + [{2|3|{size}}] + [1] * {after})
    tf.repeat({x}, {2|3}, {d})
    """,
)
_add("resampling", "`layers.UpSampling{s}D({2|3})`({x})", ranks=_SPATIAL)
_add(
    "resampling",
    """
    tf.image.resize({x}, {spatial}, '{nearest|bilinear|bilinear|bicubic}')
    tf.image.resize({x}, {spatial}, {'area'|'lanczos3'|'bilinear', antialias=True})
    tf.image.resize({x}, {shape}[1:3] * 2, '{nearest|bilinear}')
    tf.image.resize({x}[:, ::2], {shape}[1:3], '{nearest|bilinear}') + {x}
    old_image.resize_{bilinear|nearest_neighbor}({x}, {spatial}, align_corners={b})
    `layers.{UpSampling2D(2, interpolation='bilinear')|Resizing(3, 4)}`({x})
    tf.nn.depth_to_space(tf.tile({x}, [1, 1, 1, 4]), 2)
    tf.nn.space_to_depth(tf.pad({x}, [[0, 0], [0, {shape}[1] % 2], [0, {shape}[2] % 2], [0, 0]]), 2)
    tf.image.{flip_left_right({x})|resize_with_crop_or_pad({x}, 3, 4)|central_crop({x}, 0.6)}
    """,
    ranks=(4,),
)
_add(
    "products",
    """
    `layers.Dense({1|2|4}, {None|'relu'}, use_bias={b})`({x}[..., :{w}])
    {x} @ `weight({w}, {2|4})`
    tf.einsum('...i,...i->...', {x}, {z})
    tf.tensordot({x}, `weight({c}, 2)`, [[1], [0]])
    """,
)
_add(
    "products",
    """
    tf.matmul({x}, {{z}|{like}}, transpose_{a|b}=True)
    tf.linalg.matvec({x}, {z}[..., 0, :])
    tf.einsum('{...ij,...kj->...ik|...ij,...ik->...jk|...ij,...ji->...i}', {x}, {z})
    """,
    ranks=_SPATIAL,
)
_add(
    "sequences",
    """
    `layers.MultiHeadAttention({1|2}, 2)`({x}[..., :{w}], {memory}, use_causal_mask={b})
    `layers.{Attention|AdditiveAttention}()`([{x}[..., :{w}], {memory}], use_causal_mask={b})
    {v} = {memory};;{v} = tf.nn.softmax(tf.matmul({x}, {v}, transpose_b=True) / {w} ** 0.5) @ {v}
    `layers.{LSTM|GRU|SimpleRNN}(2, return_sequences={b}, go_backwards={b})`({x}[..., :{w}])
    `layers.Bidirectional(layers.{LSTM|GRU}(2, return_sequences={b}))`({x}[..., :{w}])
    `layers.TimeDistributed(layers.Dense(2))`({x}[..., :{w}])
    """,
    ranks=(3,),
)
_add(
    "losses",
    """
    tf.reduce_mean({({x} - {z}) ** 2|tf.abs({x} - {z})|tf.nn.sigmoid_cross_entropy_with_logits(real({mask}), {x})})
    tf.nn.sparse_softmax_cross_entropy_with_logits(tf.argmax({z}, -1), {x})
    tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax({z}), {x})
    keras.losses.{mean_squared_error({z}, {x})|huber({z}, {x})|binary_crossentropy(real({mask}), {unit})}
    {tf.nn.l2_loss({x})|tf.reduce_sum({x} ** 2) / real(tf.size({x}))}
    """,
)
_add(
    "creation",
    """
    tf.{zeros_like({x})|ones_like({x})|ones({shape})|fill([{rows}, {size}, 2], {{num}|{real}})}
    {x} + real({ramp})
    {x} * tf.sin(real({ramp}) / real({size}))
    {x} + tf.reshape(tf.linspace({0.0|-1.0}, 1.0, {n}), [{column}])
    {flat}[:, :1, None] * tf.eye({size}, {size})
    {flat}[:, :1, None] + real(tf.meshgrid(tf.range({size}), tf.range({size}))[{0|1}])
    {flat}[:, :1] + real(tf.range({{size}|1, {size} + 1|0, {size}, 2|{size}, 0, -1}))
    """,
)
_add(
    "shapes",
    """
    {x}[{index}]
    {x}[{index}]
    {x}[{before}{slice}]
    {x}[{before}{0|-1|1|{n} // 2|{n} - 1}]
    tf.slice({x}, [0] * {p} + [{0|1|{n} // 2}] + [0] * {after}, [-1] * {p} + [{-1|1|{n} // 2}] + [-1] * {after})
    {ops.{swapaxes|moveaxis}({x}, {d}, {e})|tf.transpose({x}, {permutation})}
    {tf.expand_dims({x}, {p})|{x}[..., None]|tf.squeeze({x}[{before}:1], {d})}
    tf.reshape({x}, [{rows}, {-1|-1, {shape}[-1]|{n}, -1|-1, {n}|-1, 2|2, -1}])
    tf.reshape({x}, tf.concat([{shape}[:{p}], [{-1, 2|2, -1|1, -1}], {shape}[{p} + 1:]], 0))
    tf.reshape({x}, tf.concat([{shape}[:{p}], [-1], {shape}[{p} + 2:]], 0))
    tf.reshape(tf.cumsum({flat}, 1), {shape})
    tf.reshape(ops.swapaxes({x}, {d}, {e}), {shape})
    tf.reshape(tf.reshape({x}, [-1, {w}]) @ `weight({w}, 2)`, tf.concat([{shape}[:-1], [2]], 0))
    `layers.{Flatten()|Reshape((-1, {w}))|Permute({permutation}[1:])}`({x})
    tf.broadcast_to({x}[..., None], tf.concat([{shape}, [{2|{size}}]], 0))
    tf.broadcast_to({x}[{before}:1], {shape})
    tf.cumsum(tf.tanh({x}[0]))[None]
    """,
)
_add(
    "shapes",
    "{{steps}|{x}[0]|tf.reshape({x}, {[-1]|[-1, {shape}[-1]]})|tf.transpose({x})|{x}[None]}",
    final=True,
)
_add(
    "sizes",
    """
    {x} {+|-|*} {real}
    tf.reduce_sum({x}, {d}) / real({n})
    {x} / {real({size}) ** 0.5|tf.math.log(real({size}) + 1)}
    tf.where({ramp} {>=|<} {size}, {num}, {x})
    {x}[{before}:tf.{maximum|minimum}({size}, {2|3|{size}})]
    {x}[{before}:whole({real} * 0.7) + 1]
    {x} * real(tf.reduce_{sum|prod|max}({shape}[1:]))
    {x} * 2 if {test} else {{x}|tf.cos({x})|tf.reverse({x}, [{d}])}
    {x} / {x}.shape[{d}]
    """,
)
_add(
    "control",
    """
    tf.cond({tf.reduce_sum({y}) > 0|tf.reduce_any({mask})|tf.constant(3) < {size}}, lambda: tf.tanh({x}),
      lambda: {{x} - 1|tf.cumsum({x}, {d})})
    tf.cond(`weight()` > 0, lambda: tf.reduce_max({x}, {d}), lambda: tf.reduce_mean({x}, {d}))
    tf.cond(tf.reduce_min({x}) > -1, lambda: tf.sqrt({x} + 1), lambda: {x} * 2)
    tf.switch_case(tf.reduce_sum(whole({mask})) % 2, [lambda: tf.sin({x}), lambda: tf.reverse({x}, [{d}])])
    tf.while_loop(lambda i, t: i < 3, lambda i, t: (i + 1, tf.tanh(t + tf.reduce_mean(t, {d}, True))), (0, {x}))[1]
    tf.while_loop(lambda i, t: i < {n}, lambda i, t: (i + 1, t * 0.5 + tf.gather({x}, i, axis={d})),
      (0, tf.reduce_sum({x}, {d})))[1]
    tf.while_loop(lambda t: tf.reduce_sum(tf.abs(t)) > 2, lambda t: [t * 0.5], [tf.tanh({x})])[0]
    ops.moveaxis(tf.scan(lambda h, step: tf.tanh(h + step), {steps}, reverse={b}), 0, {d})
    tf.{foldl|foldr}(lambda h, step: h * 0.5 + step, {steps})
    ops.moveaxis(tf.map_fn(tf.tanh, {steps}), 0, {d})
    tf.{map_fn|vectorized_map}(lambda row: row - tf.reduce_mean(row), {x})
    tf.function(lambda t: t - tf.reduce_mean(t, {d}, keepdims=True))({x})
    """,
)
_add(
    "gradients",
    """
    {x} * tf.stop_gradient({{y}|tf.reduce_max({x}, {d}, keepdims=True)})
    clip_gradient({x})
    centre_gradient({x})
    tf.recompute_grad(lambda t: tf.sin(t) * tf.reduce_mean(t, {d}, keepdims=True))({x})
    """,
)
_add(
    "infinities",
    """
    tf.{reduce_max|argmax}({hidden}, {d}) > 0
    {tf.exp|tf.sigmoid|tf.nn.relu}({{hidden}|tf.sort({hidden}, {d})})
    tf.{nn.softmax|reduce_logsumexp}(tf.where({ramp} {> 1|% 2 == 1}, -np.inf, {x}), {d})
    tf.{nn.softmax|reduce_logsumexp}(tf.pad({x}, {widths}, constant_values=-np.inf), {d})
    tf.argmin(tf.where({mask}, np.inf, {x}), {d})
    tf.argsort({hidden}, {d}, '{ASCENDING|DESCENDING}', stable=True)
    """,
)
_add(
    "unusual",
    """
    tf.math.{real|imag}(tf.signal.rfft({x}))
    tf.signal.frame({x}, {2|3}, {1|2}, pad_end={b}, axis={d})
    tf.boolean_mask({x}, {mask})[None]
    tf.linalg.{diag({x})|inv({x}[..., None] * {x}[..., None, :] * 0.1 + tf.eye({shape}[-1]))}
    """,
)

# Steps that make a tensor for a recipe that no live variable suits, by the kind that it needs.
ADAPTERS = {
    "int": Recipe("{{places}|whole({mask}) * 3|whole(tf.clip_by_value({x}, -3, 3) * 2)}"),
    "bool": Recipe("{x} {>|<} {0.1|{y}}"),
    "float": Recipe(
        "{tf.reshape({x}, [{rows}, -1, {w}])|ops.swapaxes({x}, 1, -1)|{x}[..., None] * [1.0, 2.0]}",
        ranks=range(2, 6),
    ),
}
