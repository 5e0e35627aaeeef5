"""The operations of Paddle's programs, one template a line. `_templates` explains the notation.

A template need not fit every tensor: the generator runs each step, and draws again if Paddle rejects it.
"""

from tests.programs._templates import Recipe, Recipes

_ANY = range(7)
_SPATIAL = (3, 4, 5)

IMPORTS = """
import math

import paddle
import paddle.nn.functional as F
from paddle import nn


def weight(*shape):
    return paddle.create_parameter(shape, "float32")


def evaluating(layer):
    layer.eval()
    return layer


def real(x):
    return paddle.to_tensor(x).astype("float32")


class ClipGradient(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return gradient.clip(-0.4, 0.4)
"""

MACROS = {
    "b": "{True|False}",
    "num": "{0.5|-1.5|2.0|0.3|-0.7|3.0}",
    "rows": "{x}.shape[0]",
    "n": "{{x}.shape[{d}]|{x}.shape[{d}]|{x}.shape[{d}]|paddle.shape({x})[{d}]}",
    "length": "{{n}|{n}|{a}.shape[{g}]}",
    "size": "{{length}|{length}|{length}|({length} + {1|2})|({length} // 2 + 1)|({length} * 2)"
    "|({length} % 3 + 1)|(({length} + 1) // 2)}",
    "real": "{real({size})|({size} / {2|3})|({size} * 0.3)|real({size}) ** 0.5|real({size} - {size})}",
    "test": "{{size} {>|<|>=|==|!=} {1|2|3|4|5}|{size} % 2 == 0|{size} {>|<=} {size}}",
    "mask": "{({z} > {0.1|-0.4|0.7})|({z} < 0.3)|{flags}}",
    "slice": "{:|1:|:-1|::2|1::2|:2|-2:|1:-1|:1|-1:|1:3|2:|-3:-1|::3|::-1|:{n} // 2|{n} // 2:|:{size}|-{size}:}",
    "ramp": "paddle.arange({n}).reshape([{column}])",
    # Indices along axis d: a list with repeats, and one for each element of x.
    "ids": "{(paddle.arange({size}) * {1|2|3} % {n})|paddle.arange({n}).flip(0)|paddle.arange(0, {n}, 2)"
    "|paddle.to_tensor([0, 0])}",
    "places": "{(({z} > 0).astype('int64').cumsum({d}) % {n})|{order}|(({z} > 0.2).astype('int64') * ({n} - 1))}",
    "order": "{z}.argsort({d}, stable=True)",
    # Which of two equal elements `topk` takes is not defined.
    "untied": "({x}.sin() + {ramp}.astype('float32') * 0.0137)",
    "positive": "({x}.abs() + 0.5)",
    "unit": "(F.sigmoid({x}) * 0.9 + 0.05)",
    "hidden": "{x}.masked_fill({mask}, -math.inf)",
    "axes": "{{d}|{d}|[{d}, {e}]|list(range(1, {rank}))}",
    "padding": "{0|1|1|2|'SAME'|'SAME'|'VALID'}",
    "reduction": "reduction='{mean|mean|sum|none}'",
    "format": "data_format=['NCW', 'NCHW', 'NCDHW'][{s} - 1]",
    # What stands in for y, z and like where no variable fits.
    "new_y": "({x} * 3).cos(){||.sum({d}, keepdim=True)|.sum()}",
    "new_z": "({x} * 2).sin()",
    "new_like": "{x}[{before}{slice}].cos()",
}

RECIPES = Recipes(ranks=range(2, 6))
_add = RECIPES.add

_add(
    "pointwise",
    """
    {x} {+|-|*} {{y}|{y}|{num}|{a}}
    {{y}|{num}} {/|/|%} {positive}
    paddle.{maximum|minimum|fmax|logaddexp|atan2|hypot|multiply}({z}, {positive})
    {x}.{abs|neg|sign|square|floor|ceil|round|trunc|sin|cos|atan|tanh|asinh|erf|sigmoid}()
    {x}.clip(-1.2, 1.2).{exp|expm1|sinh|cosh|tan}()
    {positive}.{log|log2|log10|log1p|sqrt|rsqrt|reciprocal|lgamma|digamma}()
    {unit}.{asin|acos|atanh|erfinv|logit}()
    {{x} ** {2|3}|{positive} ** {0.5|-1|{z}.tanh()}|2 ** {x}.tanh()}
    F.{relu|relu6|leaky_relu|elu|selu|celu|gelu|silu|swish|mish|hardtanh|hardswish|hardsigmoid}({x})
    F.{hardshrink|softshrink|softplus|log_sigmoid|softsign|tanhshrink|thresholded_relu}({x})
    {{x}.{clip(-0.5, 0.6)|clip(min=0.1)|scale(2.0, 0.5)|lerp({z}, 0.3)}|paddle.add_n([{x}, {z}])}
    paddle.where({mask}, {{x}|{z}}, {z} * {num})
    {x}.masked_fill({mask}, {num})
    {x} {>|<|>=|<=|!=} {{y}|0.15}
    {x}.{isnan()|isfinite()|scale(2).astype('int64')|astype('float64').astype('float32')|clone()}
    {x} * `weight({w})` + `weight({1|{w}})`
    """,
    ranks=_ANY,
)
# The backward pass of PReLU ends the process in Paddle 3.3 unless its input needs a gradient.
_add(
    "pointwise", "{paddle.{triu|tril}({x}, {0|1|-1})|`nn.PReLU({1|{c}})`({x} * `weight(1)`)}", ranks=_SPATIAL
)
_add(
    "integers",
    """
    {x} {+|*|//|%} {1|2|3}
    {x} {+|*|==|<} {size}
    {x}.{astype('float32')|{sum|cumsum|max|argmax|flip}({d})|clip(0, 2)}
    {x}.{sort|argsort}({d}, descending={b}, stable=True)
    `nn.Embedding(5, {2|4}{|, padding_idx=0})`({x}.abs() % 5)
    F.one_hot({x}.abs() % 3, {3|4})
    """,
    kind="int",
)
_add(
    "integers",
    """
    {~{x}|{x} & {mask}|{x} ^ {mask}|{x}.logical_or({mask})}
    {{x}.{any|all|sum}({|{d}})|{x}.astype('float32'){| * {y}}}
    """,
    kind="bool",
)
# Random numbers differ from the loop's, so these steps draw them in ways that leave one possible result.
_add(
    "noise",
    """
    {x} * (paddle.{rand|randn}({{x}.shape|paddle.shape({x})}) < 9).astype('float32')
    {x} + F.{dropout|dropout{s}d}({x} * 0, 0.5, training={b})
    F.dropout({x}, 0.3, training=False, mode='{upscale_in_train|downscale_in_infer}')
    """,
)
_add(
    "convolution",
    """
    `nn.Conv{s}D({c}, {1|2|4}, {window}, {strides}, {padding}, bias_attr={None|False})`({x})
    `nn.Conv{s}D({c}, 2, {window}, {1|2}, {0|1|2}, {dilations})`({x})
    `nn.Conv{s}D({c}, {c} * {1|2}, {window}, {1|2}, {padding}, groups={2|{c}})`({x})
    `nn.Conv{s}D({c}, 2, {window}, {strides}, list({margins}))`({x})
    `nn.Conv{s}D({c}, 2, 3, {1|2}, 1, padding_mode='{reflect|replicate|circular}')`({x})
    `nn.Conv{s}D({w}, 2, {window}, {strides}, {padding}, data_format=['NLC', 'NHWC', 'NDHWC'][{s} - 1])`({x})
    `nn.Conv{s}DTranspose({c}, 2, {window}, {strides}, {0|0|1|'SAME'|'VALID'})`({x})
    `nn.Conv{s}DTranspose({c}, {c}, 3, 2, {0|1}, {0|1}, groups={1|{c}}, dilation={1|2})`({x})
    """,
    ranks=_SPATIAL,
)
_add(
    "pooling",
    """
    F.max_pool{s}d({x}, {2|3}, {1|2|None}, {0|1|'SAME'})
    F.max_pool{s}d({x}, 3, 2, {0|1}, ceil_mode=True)
    F.avg_pool{s}d({x}, {2|3}, {1|2|3}, {0|1|'SAME'}, exclusive={b})
    F.avg_pool{s}d({x}, {2|3}, 2, 0, ceil_mode=True, exclusive={b})
    `nn.{Max|Avg}Pool{s}D({window}, {strides}, '{SAME|VALID}')`({x})
    F.adaptive_{avg|avg|max}_pool{s}d({x}, {1|1|2|3})
    """,
    ranks=_SPATIAL,
)
_add(
    "normalisation",
    """
    `evaluating(nn.BatchNorm{{s}D|}({c}))`({x})
    `nn.GroupNorm({1|2|{c}}, {c}, 0.01)`({x})
    `nn.InstanceNorm{s}D({c}, 0.01)`({x})
    F.local_response_norm({x}, 3, alpha=0.5)
    """,
    ranks=_SPATIAL,
)
_add(
    "normalisation",
    """
    `nn.LayerNorm({w}, 0.001)`({x})
    F.normalize({positive}, p={1|2}, axis={d})
    ({x} - {x}.mean({d}, keepdim=True)) * ({x}.var({d}, unbiased=False, keepdim=True) + 0.01).rsqrt()
    """,
)
_add(
    "batch_norm",
    "`nn.BatchNorm{{s}D|}({c}, momentum={0.5|0.9}, epsilon=0.01)`({x})",
    ranks=_SPATIAL,
    pooled=True,
)
_add("batch_norm", "`nn.BatchNorm1D({c}, epsilon=0.01)`({x})", ranks=(2,), pooled=True)
_add(
    "reductions",
    """
    {x}.{sum|mean|max|min|amax|amin|logsumexp|nansum}({axes}, keepdim={b})
    {x}.{sum|mean|max|min|argmax}()
    {unit}.prod({d}, keepdim={b})
    {x}.{argmax|argmin}({d}, keepdim={b})
    {x}.{var|std}({axes}, unbiased={b}, keepdim={b})
    paddle.linalg.norm({positive}, {1|2|3|math.inf}, {d}, keepdim={b})
    F.cosine_similarity({positive}, {z} + 2, {d})
    F.{softmax|log_softmax}({x}, {d})
    {{x}.{cumsum|logcumsumexp}|{unit}.cumprod}({d})
    paddle.{cummax|cummin}({x}, {d})[0]
    {mask}.{any|all|sum}({axes})
    """,
)
_add(
    "sorting",
    """
    {x}.{sort|argsort}({d}, descending={b}, stable=True)
    {untied}.topk({1|2|{n}|({n} + 1) // 2}, {d}, largest={b})[{0|1}]
    """,
)
_add(
    "indexing",
    """
    {x}[{before}{ids}]
    paddle.{index_select|gather}({x}, {ids}, {p})
    paddle.take_along_axis({x}, {{places}|{x}.argmax({d}, keepdim=True)}, {d})
    paddle.put_along_axis({x}, {order}, {z}, {d}, '{assign|add}')
    paddle.index_add({x}, paddle.arange({n}) // 2, {p}, {z})
    paddle.gather_nd({x}, paddle.stack([paddle.arange({rows}), {x}.flatten(1).argmax(1) % {x}.shape[1]], 1))
    {v} = {x}.clone();;{v}[{before}{0|-1|{slice}}] = {num}
    {v} = {x}.clone();;{v}[{before}{1:|:-1}] = {z}[{before}{1:|:-1}]
    {x}.flip({axes})
    {x}.roll({1|-1|2|{size}}, {d})
    {x} + {`weight(40)`[:{n}]|`nn.Embedding(40, 1)`(paddle.arange({n}))}.reshape([{column}])
    """,
)
_add(
    "joining",
    """
    paddle.concat([{x}, {like}{||, {x}}], {d})
    paddle.concat([{x}.mean({d}, keepdim=True), {x}], {d})
    paddle.concat([{x}.flatten(1), {a}.flatten(1)], 1)
    paddle.concat([`weight(1, 1, {w})`.expand([{rows}, -1, -1]), {x}], 1)
    paddle.stack([{x}, {z}], {{d}|-1})
    F.pad({x}, [0, 0] * {p} + [{0|1|2}, {0|1|2}] + [0, 0] * {after}{|, value={num}})
    paddle.diff({x}, axis={d})
    {{x}.split({2|[1, -1]}, {d})|{x}.chunk(2, {d})|{x}[..., :{w}].unbind(-1)}[{0|-1}]
    F.glu({x}, {d})
    {x}.tile([{2|3}] + [1] * {after})
    {x}.repeat_interleave({2|3}, {d})
    """,
)
_add(
    "joining",
    """
    F.pad({x}, list({margins}), '{constant|reflect|replicate|circular}')
    F.pad({x}, [0, -{x}.shape[-1] % 4] + [0, 0] * ({s} - 1))
    """,
    ranks=_SPATIAL,
)
_add(
    "resampling",
    """
    F.interpolate({x}, {list({spatial})|scale_factor={2|0.5|1.5}}, mode='{linear}', align_corners={b},
      align_mode={0|0|1}, {format})
    """,
    ranks=_SPATIAL,
)
# As with PReLU, the image of `grid_sample` must need a gradient.
_add(
    "resampling",
    """
    F.interpolate({x}, {list({spatial})|scale_factor={2|0.5|1.5}}, mode='{nearest|nearest|bicubic}')
    F.interpolate({x}[:, :, ::2], {paddle.shape({x})|{x}.shape}[2:], mode='{nearest|bilinear}') + {x}
    `nn.Upsample(scale_factor=2, mode='{nearest|bilinear}')`({x})
    F.{pixel_shuffle({x}.tile([1, 4, 1, 1]), 2)|pixel_unshuffle({x}.tile([1, 1, 2, 2]), 2)|channel_shuffle({x}, 2)}
    F.grid_sample({x} * `weight(1)`, paddle.stack([{z}[:, 0], {x}[:, -1]], -1).sin() * 1.2,
      'bilinear', '{zeros|border}', {b})
    F.unfold({x}, {1|2}, {1|2}, {0|1})
    """,
    ranks=(4,),
)
_add(
    "products",
    """
    `nn.Linear({w}, {1|2|4}, bias_attr={None|False})`({x})
    {x} @ `weight({w}{|, 2})`
    paddle.einsum('...i,...i->...', {x}, {z})
    """,
)
_add(
    "products",
    """
    paddle.matmul({x}, {{z}|{like}}, transpose_{x|y}=True)
    paddle.bmm({x}, {z}.transpose([0, 2, 1]))
    paddle.einsum('{...ij,...kj->...ik|...ij,...ik->...jk}', {x}, {z})
    """,
    ranks=_SPATIAL,
)
_add(
    "sequences",
    """
    {v} = {memory};;{v} = F.softmax(paddle.matmul({x}, {v}, transpose_y=True) / math.sqrt({w})) @ {v}
    {v} = {memory}.unsqueeze(2);;{v} = F.scaled_dot_product_attention({x}.unsqueeze(2), {v}, {v}, is_causal={b})
    {v} = {memory};;{v} = `nn.MultiHeadAttention({w}, {1|2})`({x}, {v}, {v})
    `nn.TransformerEncoderLayer({w}, 1, 3, 0.0, normalize_before={b}, layer_norm_eps=0.001)`({x})
    `nn.{LSTM|GRU|SimpleRNN}({w}, 2, {1|1|2}, '{forward|bidirect}')`({x})[0]
    `nn.{GRU|SimpleRNN}({w}, 2, direction='{forward|bidirect}')`({x})[1].transpose([1, 0, 2])
    `nn.LSTM({w}, 2, time_major=True)`({x}.transpose([1, 0, 2])){[0]|[1][0]|[1][1]}.transpose([1, 0, 2])
    `nn.RNN(nn.{GRUCell|LSTMCell}({w}, 2), is_reverse={b})`({x})[0]
    """,
    ranks=(3,),
)
_add(
    "losses",
    """
    F.{mse_loss|l1_loss|smooth_l1_loss}({x}, {z}, {reduction})
    F.binary_cross_entropy{({unit}|_with_logits({x}}, {mask}.astype('float32'), {reduction})
    F.cross_entropy({x}, {z}.argmax(-1), {reduction}{|, ignore_index=0})
    F.cross_entropy({x}, F.softmax({z}.detach()), soft_label=True, {reduction})
    """,
)
_add(
    "creation",
    """
    paddle.{zeros_like({x})|full_like({x}, {num})|ones({x}.shape)|full([{rows}, {size}, 2], {num})}
    {x} + {ramp}.astype('float32')
    {x} * paddle.sin(paddle.arange({n}, dtype='float32').reshape([{column}]) / real({size}))
    {x} + paddle.linspace({0|-1}, 1, {n}).reshape([{column}])
    {x}.flatten(1)[:, :1, None] * paddle.eye({size}, {size})
    {x}.flatten(1)[:, :1, None] + paddle.meshgrid(paddle.arange({size}), paddle.arange({size}))[{0|1}].astype('float32')
    {x}.flatten(1)[:, :1] + paddle.arange({{size}|1, {size} + 1|0, {size}, 2}).astype('float32')
    """,
)
_add(
    "shapes",
    """
    {x}[{index}]
    {x}[{index}]
    {x}[{before}{slice}]
    {x}[{before}{0|-1|1|{n} // 2|{n} - 1}]
    paddle.slice({x}, [{p}], [{0|1|-2}], [{-1|99|{n}}])
    {x}.{moveaxis({d}, {e})|transpose({permutation})}
    {{x}.unsqueeze({{p}|-1})|{x}[{before}:1].squeeze({d})}
    {x}.reshape([{0|{rows}}, {-1|-1, {x}.shape[-1]|{n}, -1|-1, {n}|-1, 2|2, -1|0, -1}])
    {x}.reshape([*{x}.shape[:{p}], {-1, 2|2, -1|1, -1}, *{x}.shape[{p} + 1:]])
    {x}.flatten({1|{p}|1, 2})
    {x}.flatten(1).cumsum(1).reshape({{x}.shape|paddle.shape({x})})
    {x}.moveaxis({d}, {e}).reshape({x}.shape)
    ({x}.reshape([-1, {w}]) @ `weight({w}, 2)`).reshape([*{x}.shape[:-1], 2])
    {x}.unsqueeze(-1).expand([*{x}.shape, {2|{size}}])
    {x}[{before}:1].{expand_as({x})|broadcast_to({x}.shape)}
    {x}.diagonal({0|1}, {d}, {e})
    {x}[0].tanh().cumsum(0).unsqueeze(0)
    """,
)
_add("shapes", "{x}{.moveaxis({d}, 0)|[0]|.flatten()|.flatten(0, 1)|.unsqueeze(0)}", final=True)
_add(
    "sizes",
    """
    {x} {+|-|*} {real}
    {x}.sum({d}) / {x}.shape[{d}]
    {x} / {math.sqrt({size})|{size} ** 0.5|float({size})}
    {x}.masked_fill({ramp} {>=|<} {size}, {num})
    {x}[{before}:{max|min}({size}, {2|3|{size}})]
    {x}[{before}:int({size} * 0.7) + 1]
    {x} * paddle.shape({x})[1:].{sum|prod|max}().astype('float32')
    """,
)
_add(
    "control",
    """
    {x} * 2 if {test} else {x}{|.cos()|.flip({d})|[{before}1:]}
    {x}.tanh() if {{y}.sum() > 0|{mask}.any()} else {x} - 1
    {v} = {x};;for _ in range(3):;;    {v} = ({v} + {v}.mean({d}, keepdim=True)).tanh()
    {v} = {x}.sum({d});;for i in range({n}):;;    {v} = {v} * 0.5 + {x}[{before}i]
    {x} + 1 if {x}.shape[1:] == {a}.shape[1:] else {x} * 2
    """,
)
_add(
    "gradients",
    """
    {x} * {{y}|{x}.max({d}, keepdim=True)}.detach()
    {v} = {x}.cos();;{v}.stop_gradient = True;;{v} = {v} * {x}
    with paddle.no_grad():;;    {v} = {x}.cumsum({d})
    ClipGradient.apply({x})
    """,
)
_add(
    "infinities",
    """
    {hidden}.{max|argmax}({d}) > 0
    {paddle.exp|F.sigmoid|F.relu}({hidden}{|.sort({d}, stable=True)})
    F.softmax({x}.masked_fill({ramp} {> 1|% 2 == 1}, -math.inf), {d})
    F.pad({x}, [0, 0] * {p} + [{0|1}, 1] + [0, 0] * {after}, value=-math.inf).logsumexp({d})
    {x}.masked_fill({mask}, math.inf).argmin({d})
    """,
)
_add(
    "unusual",
    """
    paddle.fft.{fft|rfft}({x}, axis={d}).{real|imag}()
    paddle.{rot90({x}, 1, [{d}, {e}])|trapezoid({x}, axis={d})|median({untied}, {d})}
    {x}.masked_select({mask}).unsqueeze(0)
    """,
)

# Steps that make a tensor for a recipe that no live variable suits, by the kind that it needs.
ADAPTERS = {
    "int": Recipe("{{places}|{mask}.astype('int64') * 3|({x}.clip(-3, 3) * 2).astype('int64')}"),
    "bool": Recipe("{x} {>|<} {0.1|{y}}"),
    "float": Recipe(
        "{{x}.flatten(2).moveaxis(1, -1)|{x}.moveaxis(-1, 1)|paddle.stack([{x}, {x} * 2], {1|-1})}",
        ranks=range(2, 6),
    ),
}
