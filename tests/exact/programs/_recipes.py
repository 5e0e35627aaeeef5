"""The operations that programs are made of, one template a line. `tests.programs` explains the notation.

A template need not fit every tensor: the generator runs each step, and draws again if PyTorch rejects it.
To cover a new rule, add a line to its family.
"""

from tests.programs import Recipe, Recipes

_ANY = range(7)
_SPATIAL = (3, 4, 5)

MACROS = {
    "b": "{True|False}",
    "num": "{0.5|-1.5|2|0.3|-0.7|3}",
    "n": "{x}.{shape[{d}]|shape[{d}]|size({d})}",
    "length": "{{n}|{a}.shape[{g}]|{a}.size({g})}",
    "size": "{{length}|{length}|{number}|({length} + {1|2})|({length} // 2 + 1)|({length} * 2)"
    "|({length} % 3 + 1)|(({length} + 1) // 2)|(({length} + {length}) // 2)|-(-{length} // 3)}",
    "real": "{{size}|({size} / {2|3})|{size} ** {0.5|2}|({size} + 1) ** -0.5|({size} * 0.3)|({size} - {size})"
    "|({size} / ({size} + 1))|{x}.numel()}",
    "test": "{{size} {>|<|>=|==|!=} {1|2|3|4|5}|{size} % 2{| == 0}|{size} {>|==|<=} {size}"
    "|2 < {size} < 6|{size} / 2 > 1.7}",
    "mask": "{({z} > {0.1|-0.4|0.7})|({z} < 0.3)|{flags}}",
    "slice": "{:|1:|:-1|::2|1::2|:2|-2:|1:-1|:1|-1:|1:3|2:|-3:-1|::3|:{n} // 2|{n} // 2:|:{size}|-{size}:}",
    "ramp": "torch.arange({n}).view({column})",
    # Indices along axis d: a list with repeats, a list without, and one for each element of x.
    "ids": "{(torch.arange({size}) * {1|2|3} % {n})|torch.tensor([0, {n} - 1, 0])|{distinct}"
    "|(({a}.flatten()[:5] > 0).long() * ({n} - 1))}",
    "distinct": "{torch.arange({n}).flip(0)|torch.arange(0, {n}, 2)|torch.tensor([0])|torch.arange({n} // 2)}",
    "places": "{(({z} > 0).cumsum({d}) % {n})|{order}|({z} > 0.2).long() * ({n} - 1)}",
    "order": "{z}.argsort(dim={d}, stable=True)",
    # Which of two equal elements `topk` or an unstable sort takes is not defined.
    "untied": "({x}.nan_to_num(0, 2, -2).sin() + {ramp} * 0.0137)",
    "positive": "({x}.abs() + 0.5)",
    "unit": "({x}.sigmoid() * 0.9 + 0.05)",
    "reduction": "reduction='{mean|mean|sum|none}'",
    "hidden": "{x}.masked_fill({mask}, -math.inf)",
    # What stands in for y, z and like where no variable fits.
    "new_y": "({x} * 3.0).cos(){||.sum({d}, keepdim=True)|.sum()}",
    "new_z": "({x} * 2.0).sin()",
    "new_like": "{x}[{before}{slice}].cos()",
}

RECIPES = Recipes()
_add = RECIPES.add

_add(
    "pointwise",
    """
    {x} {+|-|*} {{y}|{y}|{num}}
    {{y}|{num}} {+|-|*} {x}
    {x} {+|*} {a}
    {{y}|{num}} {/|//|%} {positive}
    torch.{div|true_divide|remainder|fmod|floor_divide|atan2|hypot|xlogy|copysign}({y}, {positive})
    torch.div({x}, {num}, rounding_mode={None|'floor'|'trunc'})
    torch.{add|sub|rsub}({x}, {y}, alpha={num})
    torch.{maximum|minimum|fmax|fmin|max|min|logaddexp|mul}({x}, {y})
    {x}.{abs|neg|sign|sgn|square|floor|ceil|round|trunc|frac|sin|cos|atan|tanh|asinh|erf|erfc|sinc|sigmoid}()
    torch.{deg2rad|nan_to_num|relu|special.expit|special.ndtr}({x})
    {x}.clamp(-1.2, 1.2).{exp|exp2|expm1|sinh|cosh|tan}()
    {positive}.{log|log2|log10|log1p|sqrt|rsqrt|reciprocal|lgamma|digamma|add(1).acosh}()
    {unit}.{asin|acos|atanh|erfinv|logit}()
    {{x} ** {2|3}|{positive} ** {0.5|-1|{y}.tanh()}|2 ** {x}.tanh()}
    F.{relu|relu6|leaky_relu|elu|selu|celu|gelu|silu|mish|hardtanh|hardswish|hardsigmoid}({x})
    F.{hardshrink|softshrink|softplus|logsigmoid|softsign|tanhshrink}({x})
    F.threshold({x}, 0.1, {num})
    {x}.{clamp(-0.5, 0.6)|clamp(min={y})|clamp_min(0.1)|clamp_max({y})|clip(max=0.4)}
    torch.{lerp|addcmul}({x}, {z}, {y})
    torch.addcdiv({z}, {y}, {positive}, value={num})
    torch.where({mask}, {{x}|{num}}, {{y}|{num}})
    {x}.masked_fill({mask}, {{num}|{y}.sum()})
    {x} {>|<|>=|<=|!=} {{y}|0.15}
    torch.bucketize({x}.detach().contiguous(), torch.tensor([-0.45, 0.35]))
    {x}.{isnan|isinf|isfinite|signbit}()
    {x}.{float().double()|to(torch.float32).type_as({x})|clone()|mul(2).long()|bool()|to({y}, copy=True)}
    torch.{complex({x}, {z})|polar({positive}, {z})}.{abs()|real|imag|conj().imag.clone()|mul(2j).real}
    {x} * `nn.Parameter(torch.empty({w}))` + `nn.Buffer(torch.empty({()|1|{w}}))`
    {x} * `nn.Parameter(torch.empty(()))`.exp()
    """,
    ranks=_ANY,
)
_add(
    "pointwise",
    """
    {x}.{triu|tril}({0|1|-1})
    `nn.PReLU({1|{c}})`({x})
    """,
    ranks=range(2, 7),
)
_add("pooling", "torch.ops.programs.sum_pairs({x})", ranks=range(2, 7))
_add(
    "integers",
    """
    {x} {+|*|//|%|&|^|<<} {1|2|3}
    {x} {+|*|==|<} {{size}|{y}}
    {x}.{double()|sum({d})|cumsum({d})|amax({d})|flip({d})|max()|clamp(0, 2)|bool()}
    {x} / {size}
    torch.isin({x}, torch.tensor([0, 3]))
    {x}.sort(dim={d}, stable=True, descending={b})[{0|1}]
    `nn.Embedding(5, {2|4}{|, padding_idx=0})`({x} % 5)
    `nn.Parameter(torch.empty(5, 2))`[{x} % 5]
    F.one_hot({x} % 3{|, 3|, 4})
    torch.bincount({x}.flatten() % 4{|, minlength=4|, minlength=2|, weights={z}.detach().flatten()})
    {a}.flatten()[{x} % {a}.numel()]
    """,
    kind="int",
)
_add(
    "integers",
    """
    {~{x}|{x} & {mask}|{x} ^ {mask}|{x}.logical_or({mask})|{x}.logical_not()}
    {x}.{any|all|sum|count_nonzero}({|{d}})
    {x}.{double()|long()|cumsum({d})|nonzero()|long().argmax({d})}
    {x} * {y}
    """,
    kind="bool",
)
# Random numbers differ from the loop's, so these steps draw them in ways that leave one possible result.
_add(
    "noise",
    """
    F.{dropout|alpha_dropout|feature_alpha_dropout}({x}, {0.5, False|0.0, True})
    F.dropout({x}, 1.0, True) + {y}
    F.dropout({x} * 0, 0.5, True) + {x}
    F.dropout{1|2|3}d({x} * 0, 0.5, True) + {x}
    {x} * (torch.{rand_like({x})|rand({x}.shape)|randn_like({x}).sigmoid()|rand({n}).view({column})} < 2)
    {x} * torch.{bernoulli(torch.ones_like({x}))|empty_like({x}).uniform_(1, 2).floor()}
    {x} * torch.{randint(2, 3, {x}.shape)|randint_like({x}, 1, 2)|empty_like({x}).normal_(2, 0)}
    """,
    aliases=True,
)
_add(
    "convolution",
    """
    `nn.Conv{s}d({c}, {1|2|4}, {k}, stride={1|2|3}, padding={0|1|2}, dilation={1|1|2}, bias={b})`({x})
    `nn.Conv{s}d({c}, {c}, {2|3|4}, padding='same', dilation={1|2}, groups={1|{c}})`({x})
    `nn.Conv{s}d({c}, 2, 3, {1|2}, 1, padding_mode='{reflect|replicate|circular}')`({x})
    `nn.ConvTranspose{s}d({c}, 2, {k}, {1, {0|1}|2, {0|1}, {0|1}}, dilation={1|2})`({x})
    F.conv{s}d({x}, {z}[:, :, :{1|2}])
    """,
    ranks=_SPATIAL,
)
# No maximum is both padded and dilated: for a window that holds only padding, torch 2.14.1 writes its gradient
# out of bounds.
_add(
    "pooling",
    """
    F.max_pool{s}d({x}, {2|3}, {1|2|None}, {0|1|1|0, 2}, ceil_mode={b})
    F.max_pool{s}d({x}, 2, {1|2}, {0|1}, return_indices=True)[{0|1}]
    F.avg_pool{s}d({x}, {2|3}, {1|2|3}, {0|1}, {b}, {b})
    F.avg_pool{2|3}d({x}, 2, 2, {0|1}, ceil_mode={b}, divisor_override=3)
    F.adaptive_{avg|max}_pool{s}d({x}, {1|2|3|{spatial}})
    F.lp_pool{s}d({positive}, 2, 2)
    """,
    ranks=_SPATIAL,
)
_add(
    "normalisation",
    """
    `nn.BatchNorm{s}d({c}, affine={b}).eval()`({x})
    `nn.GroupNorm({1|2|{c}}, {c}, affine={b})`({x})
    `nn.InstanceNorm{s}d({c}, affine={b}{)|)|, track_running_stats=True).eval()}`({x})
    F.local_response_norm({x}, {2|3}, alpha=0.5)
    """,
    ranks=_SPATIAL,
)
_add(
    "normalisation",
    """
    `nn.{LayerNorm|RMSNorm}({w}, eps=1e-3)`({x})
    F.{layer_norm|rms_norm}({x}, {x}.shape[{-1|-2|1}:], eps=1e-3)
    F.normalize({x}, p={1|2}, dim={d})
    """,
)
_add(
    "batch_norm",
    "`nn.BatchNorm{s}d({c}{||, affine=False|, momentum=None|, momentum=0.5|, track_running_stats=False})`({x})",
    ranks=_SPATIAL,
)
_add("batch_norm", "`nn.BatchNorm1d({c})`({x})", ranks=(2,))
_add("batch_norm", "`nn.BatchNorm1d({w})`({x}.reshape(-1, {w}))")
_add(
    "reductions",
    """
    {x}.{sum|mean|amax|amin|nansum|logsumexp}({{d}|{d}|({d}, {e})}, keepdim={b})
    torch.{sum|mean|amax|amin|nansum|nanmean}({x}, dim={d}, keepdim={b})
    {x}.{sum|mean|max|min|norm|argmax|argmin|std|var|tanh().prod}()
    {x}.{prod|argmax|argmin}({d}, keepdim={b})
    {x}.{max|min}({d}, keepdim={b}){[0]|[1]|.values|.indices}
    {x}.{var|std}({{d}|({d}, {e})}, {correction=0|unbiased=False|correction=1}, keepdim={b})
    {x}.norm({1|2|3|math.inf}, {d}, keepdim={b})
    torch.linalg.{vector_norm|norm}({x}, {1|2|0|math.inf|-math.inf}, {d})
    F.cosine_similarity({x}, {z}, {d})
    {{x}.softmax({d})|{x}.log_softmax({d})|F.softmax({x}, {d})|F.softmin({x}, {d})}
    {x}.{cumsum|cumprod|logcumsumexp}({d})
    {x}.{cummax|cummin}({d})[{0|1}]
    {mask}.{any|all|sum|count_nonzero}({|{d}})
    torch.fft.{fft|ifft|rfft}({x}, dim={d}).{real|imag}
    torch.fft.irfft(torch.fft.rfft({x}, dim={d}) * 2, {n}, dim={d})
    """,
)
_add("reductions", "torch.{var_mean|std_mean}({x}, {d}, correction={0|1})[{0|1}]", finite=True)
_add(
    "sorting",
    """
    {x}.sort(dim={d}, descending={b}, stable=True)[{0|1}]
    {untied}.{sort({d}, {b})[{0|1}]|argsort({d}, {b})}
    {untied}.topk({1|2|{n}|({n} + 1) // 2|min(3, {n})}, {d}, largest={b})[{0|1}]
    {x}.detach().{topk({k}, {d}, {b})|sort({d}, {b})}.values
    """,
)
_add(
    "selection",
    """
    {x}[{mask}]
    {x}.masked_select({mask})
    {x}[{before}{mask}.movedim({d}, 0).reshape({n}, -1)[:, 0]]
    {x}[{mask}.any(-1)]
    {{mask}|{x}.relu()}.nonzero({)|)|as_tuple=True)[-1]}
    {x}[torch.{where({mask})|nonzero({mask}, as_tuple=True)}]
    {x}.masked_scatter({mask}, {{z}|{z}.flatten() * 2|torch.arange(700.0)})
    torch.bincount({places}.flatten(){|, minlength=3|, minlength={n}|, {x}.detach().flatten()})
    torch.histc({x}.detach(){|.flatten()}, {3|4}{, -1.1, 1.3|, -1.1, 1.3|})
    """,
)
_add(
    "indexing",
    """
    {x}[{before}{ids}]
    {x}[{before}{[0]|[0, -1]|[-1, 0, 0]|{ids} - {n}|{ids}[None]}]
    {v} = {ids};;{v} = {x}[{before}{v}, {{v} * 0|0|-1|None|1:}]
    {x}.index_select({d}, {ids})
    {x}.{gather({d}, {places})|gather({d}, ({places})[{before}:2])|take_along_dim({order}, {d})}
    {v} = {ids};;{v} = {x}.index_add({d}, {v}, {z}.index_select({d}, {v}){|, alpha=2})
    {x}.index_fill({d}, {ids}, {num})
    {x}.index_copy({d}, torch.arange({n}).flip(0), {z})
    {x}.scatter({d}, {{order}, {z}|{places}, {num}|{order}[{before}:1], {z}})
    {{x}|torch.zeros_like({x})}.scatter_add({d}, {places}, {z})
    {x}.scatter_reduce({d}, {places}, {z}, '{sum|amax|amin|mean}', include_self={b})
    {x}.movedim({d}, 0).index_put(({ids},), {y}.mean(), accumulate=True)
    {x}.index_put(({mask},), torch.tensor(0.5), accumulate={b})
    {x}.flip({{d}|({d}, {e})})
    {x}.roll({{1|-1|2|{size}}, {d}|(1, -2), ({d}, {e})|1})
    `nn.Embedding(40, 2)`(torch.arange({n}){|[None]})
    `nn.Parameter(torch.empty(1, 12, 2))`[:, :{n}] * 2
    F.one_hot({places} % 3, 3)
    """,
)
_add(
    "joining",
    """
    torch.{cat|concat}([{x}, {like}{||, {x}}], {d})
    torch.cat([{x}.sum({d}, keepdim=True), {x}], dim={d})
    torch.cat([{x}.flatten(), {a}.flatten(){|, torch.ones(2)|, torch.empty(0)}])
    torch.cat([`nn.Parameter(torch.empty(1, 1, {w}))`.expand({x}.shape[0], -1, -1), {x}], 1)
    torch.stack([{x}, {z}], {{d}|0|-1})
    F.pad({x}, ({0|1|2|-1}, {0|1|-1|{size}|-{x}.shape[-1] % 4}{||, 1, 0}){|, value={num}})
    {x}.diff(dim={d}{||, prepend={like}|, n=2})
    torch.{hstack|vstack|dstack|column_stack}([{x}, {z}])
    F.glu({x}, {d})
    {x}.{repeat|tile}([{1|2}] * ({x}.ndim - 1) + [{1|2}]{| + [1]})
    {x}.repeat_interleave({2|{size}}{, {d}|, dim={d}|})
    """,
)
# torch 2.14.1 returns an empty tensor from `pixel_unshuffle` in the shape that it came in.
_add(
    "joining",
    """
    F.pad({x}, {margins}, '{constant|reflect|replicate|circular}')
    F.{pixel_shuffle|pixel_unshuffle|channel_shuffle}({x}, 2) if {x}.numel() else {x}.clone()
    F.pixel_unshuffle(F.pad({x}, (0, {x}.shape[-1] % 2, 0, {x}.shape[-2] % 2)), 2) if {x}.numel() else {x}.clone()
    """,
    ranks=_SPATIAL,
)
_add(
    "resampling",
    """
    F.interpolate({x}, {size={spatial}|scale_factor={2|0.5|1.5|0.7}}, mode='{nearest|nearest-exact|area}')
    F.interpolate({x}, {size={spatial}|scale_factor={2|0.5|1.5}}, mode='{linear}', align_corners={b})
    F.interpolate({x}, scale_factor={1.3|0.6}, mode='{linear}', recompute_scale_factor=True)
    """,
    ranks=_SPATIAL,
)
_add(
    "resampling",
    """
    F.interpolate({x}, {{spatial}|scale_factor={0.6|2}}, mode='{bilinear|bicubic}', antialias={b})
    F.grid_sample({x}, torch.stack([{z}[:, 0], {x}[:, -1]], -1).nan_to_num(0, 1, -1).sin() * 1.2,
      '{bilinear|nearest|bicubic}', '{zeros|border|reflection}', {b})
    F.grid_sample({x}, `nn.Parameter(torch.empty(1, 2, 3, 2))`, padding_mode='{zeros|border}', align_corners={b})
    F.unfold({x}, {1|2}, padding={0|1}, stride={1|2})
    """,
    ranks=(4,),
)
_add(
    "products",
    """
    `nn.Linear({w}, {1|2|4}, bias={b})`({x})
    {x} @ `nn.Parameter(torch.empty({w}{|, 2}))`
    {{x} @ {z}.mT|{x}.mT @ {z}|torch.matmul({x}, {like}.transpose(-1, -2))}
    {x}.flatten() @ {z}.flatten()
    torch.outer({x}.flatten()[:6], {a}.flatten()[:{size}])
    torch.einsum('{...i,...i->...|...ij,...kj->...ik|...ij,...ik->...jk|...i,...j->...ij}', {x}, {z})
    torch.einsum('{...ij->...ji|...ij->...i|...ii->...i}', {x}) * 2
    """,
)
_add(
    "products",
    """
    torch.bmm({x}, {z}.mT)
    torch.cdist({x}, {memory} + 1, {1|2})
    torch.baddbmm({{x}[..., :1]|{y}.sum()|{x} @ {x}.mT}, {x}, {z}.mT, beta={0|1|0.5}, alpha={1|2})
    torch.addmm({x}[0, :, :1], {x}[0], {z}[0].t())
    {torch.mm({x}[0].T, {z}[0])|torch.mv({x}[0], {z}[0, 0])|F.linear({x}, {z}[0])}
    torch.einsum('{bij,bkj->bik|bij,bij->b|bij,cik->jk}', {x}, {z})
    """,
    ranks=(3,),
)
# The grouped product takes no float64. Small whole numbers keep float32 free of rounding.
_add(
    "products",
    """
    {v} = {x}.detach().reshape(-1, 1).nan_to_num().clamp(-9, 9).mul(torch.arange(4)).round().float();;
     {v} = torch._grouped_mm({v}, torch.arange(32).view(2, 4, 4).float(),
      torch.tensor([{v}.shape[0] // {2|3}, {v}.shape[0]], dtype=torch.int32)).double()
    """,
)
_add(
    "sequences",
    """
    F.scaled_dot_product_attention({x}, {memory}, {memory}{|, is_causal=True|, scale=0.7})
    F.scaled_dot_product_attention({x}[:, None], {z}[:, None], {x}[:, None], ({x} @ {z}.mT){| > -0.5})
    {v} = {memory};;{v} = `nn.MultiheadAttention({w}, {1|2}, batch_first=True)`({x}, {v}, {v},
      need_weights={b})[{0|0|1}]
    `nn.MultiheadAttention({w}, 1)`(*[{x}.transpose(0, 1)] * 3{|, key_padding_mask={z}[..., 0]})[0]
    `nn.TransformerEncoderLayer({w}, 1, 3, 0.0, batch_first=True, norm_first={b})`({x})
    `nn.{GRU|RNN}({w}, 2, {1|1|2}, batch_first={True|True|False}, bidirectional={b})`({x})[{0|1}]
    `nn.RNN({w}, 2, nonlinearity='relu')`({x}.transpose(0, 1))[{0|1}]
    `nn.LSTM({w}, 2, batch_first=True, bidirectional={b}{||, proj_size=1})`({x}){[0]|[1][0]|[1][1]}
    """,
    ranks=(3,),
    finite=True,
)
_add(
    "infinities",
    """
    F.scaled_dot_product_attention({x}, {z}, {x}, ({x} @ {z}.mT).masked_fill({z} @ {x}.mT > 0.3, -math.inf))
    """,
    ranks=(3, 4),
    finite=True,
)
_add(
    "losses",
    """
    F.{mse_loss|l1_loss|smooth_l1_loss|huber_loss}({x}, {z}, {reduction})
    F.binary_cross_entropy({unit}.nan_to_num(0.5), {mask}.double(), {reduction})
    F.binary_cross_entropy_with_logits({x}, {z}.sigmoid(), {reduction}{|, pos_weight=torch.tensor(2.0)})
    F.kl_div({x}, {z}.sigmoid(), reduction='{batchmean|sum|none}')
    """,
)
_add(
    "losses",
    """
    F.{cross_entropy|nll_loss}({x}, {z}.argmax(1), {reduction}{|, ignore_index=0|, weight=torch.arange({c}) + 0.5})
    F.cross_entropy({x}, {{z}.argmax(1)|{z}.softmax(1)}, {reduction}, label_smoothing={0.0|0.1})
    F.cross_entropy({x}.reshape(-1, {w}), {z}.argmax(-1).masked_fill({z}[..., 0] > 0.8, -100).flatten(), {reduction})
    """,
    ranks=range(2, 6),
)
_add(
    "losses",
    """
    F.ctc_loss({x}.log_softmax(-1).transpose(0, 1), ({z}[:, ::3, 0] > 0).long() % ({w} - 1) + 1,
      [{x}.shape[1]], [({x}.shape[1] + 2) // 3], {reduction}, zero_infinity=True)
    """,
    ranks=(3,),
)
_add(
    "creation",
    """
    torch.{zeros|ones}({{x}.shape|{size}|1, {size}, 2|{size}, {size}})
    torch.{zeros_like({x})|ones_like({x})|full_like({x}, {num})|full(({size}, 2), {{num}|{real}})}
    {x}.{new_zeros({size})|new_ones((1, {size}))|new_full({x}.shape, 0.5)|new_tensor([{size}, 2])}
    torch.arange({{size}|1, {size} + 1|0, {size}, 2|{size}, 0, -1|0, {size}, 0.75}){||.double()|[None]}
    torch.linspace({0|-1}, {1|{size}}, {{size}|3})
    torch.{tensor|as_tensor}({{size}|[{size}, {size}]|[{real}]|{x}.shape})
    torch.meshgrid(torch.arange({size}), torch.arange({size}), indexing='{ij|xy}')[{0|1}] * 1.0
    torch.{eye({size})|eye({size}, {2|{size}})|logspace(0, 1, {size})|arange({mask}.sum())}
    {x} + {ramp}
    """,
)
_add(
    "constants",
    """
    torch.{zeros|ones}({()|1|3|{w}|1, {w}|2, 3|{x}.shape})
    {torch.arange(6.0).view(2, 3)|torch.tensor([0.5, -1.0])|`nn.Parameter(torch.empty({3|1, {w}}))`.clone()}
    {v} = torch.zeros({3|2, 2|1, 4});;{v}[{0|-1|..., 1:|...}] {=|+=} {x}.{sum|mean}()
    {v} = torch.ones(1, 12);;{v}[0, :{n}] = {x}.movedim({d}, 0).reshape({n}, -1).sum(1)
    """,
)
_add(
    "views",
    """
    {x}[{index}]
    {x}[{index}]
    {x}[{before}{slice}]
    {x}[{before}{0|-1|1|{n} // 2|{n} - 1}]
    {x}.{narrow({d}, {0|1|-1}, {1|{n} - 1|{n} // 2})|select({d}, {0|-1})}
    {x}.{transpose|swapaxes|movedim}({d}, {e})
    {x}.{permute({permutation})|mT|transpose(-1, -2)}
    {x}.{unsqueeze({d})|unsqueeze({0|-1})|squeeze({d})|squeeze(0)|squeeze()}
    {x}.{view|reshape}({-1|1, -1|{n}, -1|-1, {n}|{x}.shape|{x}.shape[0], -1, {x}.shape[-1]|1, -1, 2})
    {x}.{flatten({|1|-2|0, 1})|ravel()|view_as({z})|reshape_as({z})}
    {x}.unflatten({d}, {(-1, 2)|(2, -1)|(1, -1)|({n}, 1)})
    {x}.transpose({d}, {e}).{contiguous()|reshape(-1)|flatten(1)|reshape({x}.shape)|clone()}
    {x}[{before}{slice}].{contiguous()|reshape(-1)|flatten(-2)}
    {x}.{contiguous()|to(torch.float64)|double()|contiguous(memory_format=torch.channels_last)|positive()}
    {x}.{unsqueeze(-1).expand(*{x}.shape, {2|{size}})|expand({2|1}, *{x}.shape)|expand_as({a})}
    {torch.broadcast_tensors({x}, {a})[0]|{x}[{before}:1].broadcast_to({x}.shape)}
    {x}.{detach()|detach()|data}
    {x}.{split({1|2|[1, {n} - 1]}, {d})|chunk({2|3}, {d})|tensor_split(2, {d})|unbind({d})}[{0|-1|1}]
    {x}.unfold({d}, {1|2|3}, {1|2})
    {x}.diagonal({0|1}, {d}, {e})
    torch.view_as_real(torch.view_as_complex(torch.stack([{x}, {z}], -1)) * 1j)
    """,
    aliases=True,
)
_add("copies", "{x}{.clone()| * 2| + {y}| - 1|.flip({d})|.cumsum({d})|.sum({d}, keepdim={b})|.mean({d})}")
_add(
    "edits",
    """
    {x} {+=|-=|*=} {{y}|{num}|{real}}
    {x}.{add_|sub_|mul_|copy_}({y})
    {v} = {x}.{add_({y})|mul_({num})|div_(2)|neg_()|relu_()|clamp_(-0.4, 0.6)|tanh_()|sigmoid_()}
    {x}.{zero_()|fill_({num})|fill_({y}.sum())|abs_().add_(1).log_()|clamp_(max=1).exp_()|pow_(2)}
    {x}.{masked_fill_({mask}, {num})|addcmul_({y}, {z})|lerp_({z}, 0.3)|div_({y}.abs() + 1)|cumsum_({d})}
    {v} = F.{relu|leaky_relu|silu|hardswish|elu}({x}, inplace=True)
    {x}[{index}] {=|=|+=|*=} {{num}|{y}.sum()|{real}}
    {x}[{index}] {=|+=} {z}[{index}]
    {x}[{before}{1:|:-1}] = {z}[{before}{1:|:-1}]
    {x}[{index}].{mul_(2)|zero_()|add_(1)|copy_({z}[{index}])}
    {x}.{transpose({d}, {e})|flatten()|reshape(1, -1)|contiguous()|view(-1)}{|[0]|[..., 1:]}.{mul_(2)|add_(1)}
    {x}[{mask}] {=|=|+=|*=} {{num}|{y}.sum()}
    {v} = {mask}.clone();;{x}[{v}] = {z}[{v}]
    {x}[{before}{distinct}] {=|+=} {{num}|{y}.mean()|{z}[{before}:1]}
    {x}.{scatter_({d}, {order}, {z})|scatter_add_({d}, {places}, {z})|index_fill_({d}, {ids}, {num})}
    {x}.{index_add_({d}, torch.arange({n}) // 2, {z})|masked_scatter_({mask}, {z})}
    {x}.movedim({d}, 0).index_put_(({ids},), {y}.sum(), accumulate=True)
    {x}.{triu_|tril_}({0|1})
    {x}.{detach()|data}{|[{index}]}.{mul_(2)|add_({num})|zero_()}
    with torch.no_grad():;;    {x}{.mul_(2)|.add_({y})|[{index}] = {num}|.clamp_(min=0)}
    torch.{add|mul|maximum}({z}.detach(), {y}.detach(), out={x}.detach())
    with torch.no_grad():;;    torch.{sin({z}|cumsum({z}, {d}|where({mask}, {z}, {y}}, out={x})
    """,
    ranks=_ANY,
    aliases=True,
    edits=True,
)
_add(
    "edits",
    """
    {v} = {x}[...];;{v}.{unsqueeze_({d})|squeeze_({d})|transpose_({d}, {e})}
    {v} = torch.empty({0|{x}.shape});;torch.{add({x}.detach(), 1|tanh({x}.detach()}, out={v})
    with torch.no_grad():;;    {v} = {x}{ * 2|.cumsum({d})|[{index}].clone()}
    """,
    aliases=True,
)
_add(
    "sizes",
    """
    {size}
    {{size} {+|*} {size}|max({size}, {3|{size}})|min({size}, {3|{size}})|abs({size} - 4)}
    {int({size})|int({real})|round({size} / 3)|math.{ceil|floor}({size} {/ 2|* 0.7})|len({x}.movedim({d}, 0))}
    {x} {+|-|*} {real}
    {x} / {({size} + 1)|math.sqrt({size} + 1)|float({size} + 1)|math.log({size} + 2)}
    {x}.sum({d}) / {n}
    {x}.clamp({max={real}|min=-{size}})
    {x} * ({test})
    {x}.masked_fill({ramp} {>=|<} {size}, {num})
    {x} * [1.0, 2.0, -1.0][{size} % 3]
    sum({x}.select({d}, i) * i for i in range({n})) + {x}.sum({d})
    torch.stack([row * 2 for row in {x}.movedim({d}, 0)])
    """,
)
_add(
    "branches",
    """
    {x} * 2 if {test} else {x}{|.cos()|.flip({d})|[{before}1:]|.sum({d})}
    {x}.tanh() if {{y}.sum() > 0|{mask}.any()|{mask}.all()|{x}.isfinite().all()} else {x}{| - 1|[{before}:1]}
    {v} = {x};;for _ in range(3):;;    if {v}.shape[{d}] > {2|3}:;;        {v} = {v}[{before}::2] * 2
    {x} if {{x}.shape == {a}.shape|{x}.numel() == 0|{x}.is_contiguous()} else {x} + 1
    `nn.Linear({w}, {w})`({x}) if {test} else {x}
    {x} {*|+} {{y}.sum().item()|float({y}.detach().sum())|{mask}.sum().item()|int({mask}.sum())}
    {x}[{before}:{mask}.sum(){|.item()} % 3 + 1]
    {x} + {sum({y}.flatten().tolist())|{y}.detach().numpy().sum()}
    """,
    aliases=True,
)
_add(
    "branches",
    """
    if {{test}|{y}.sum() > 0}:;;    {x}{.mul_(2)|[{index}] = 0| += {y}}
    for i in range({n}):;;    {x}[{before}i] += i
    """,
    edits=True,
)
_add(
    "infinities",
    """
    {hidden}
    {hidden}.{softmax|log_softmax|logsumexp|amax|argmax|logcumsumexp}({d})
    {hidden}.{exp()|sigmoid()|clamp(min=-2)|max({d})[{0|1}]|cummax({d})[{0|1}]|nan_to_num(0, 1, -1)}
    {hidden}.sort(dim={d}, descending={b}, stable=True)[{0|1}]
    {x}.masked_fill({ramp} {> 1|% 2 == 1}, -math.inf).{softmax|logsumexp|log_softmax}({d})
    F.pad({x}, ({0|1}, 1), value=-math.inf){|.softmax(-1)|.logsumexp(-1)|.amax(-1)|.exp()}
    ({x} + torch.full({x}.shape[-2:], -math.inf).triu(1)).softmax(-1)
    {x}.masked_fill({mask}, math.inf).{amin|argmin}({d})
    F.max_pool{1|2}d({hidden}, 2, 1, {0|1})
    """,
)
# `kron` gets copies: if its operand is edited later, torch 2.14.1 gives a wrong gradient and no error.
_add(
    "unruled",
    """
    {untied}.{median({d})[0]|median()|kthvalue(1, {d})[0]|quantile(0.3, {d})}
    torch.{rot90({x}, 1, ({d}, {e}))|trapezoid({x}, dim={d})|renorm({x}, 2, {d}, 1.0)|special.i0({x}.tanh())}
    torch.{kron({x}.flatten()[:3] * 1, {z}.flatten() * 1)|diag_embed({x})|tensordot({x}, {z}.mT, 1)}
    {x}.detach().mul(2).round().nan_to_num().{unique|unique_consecutive}()
    torch.linalg.solve({x}.sin().nan_to_num() @ {x}.sin().nan_to_num().mT + torch.eye({x}.shape[-2]), {z})
    """,
)

# Steps that make a tensor for a recipe that no live variable suits, by the kind that it needs.
ADAPTERS = {
    "int": Recipe("{{places}|{mask}.long() * 3|{x}.nan_to_num().clamp(-3, 3).mul(2).long()}"),
    "bool": Recipe("{x} {>|<} {0.1|{y}}", ranks=_ANY),
    "float": Recipe(
        "{x}{.flatten(2).mT|.flatten(1, -2)|.mT|.movedim(-1, 1)|[:, None]|.reshape(1, -1, 1) * torch.arange(1, 3)}",
        aliases=True,
    ),
}

_GENERAL = {
    "pointwise": 10,
    "integers": 3,
    "noise": 1,
    "convolution": 5,
    "pooling": 5,
    "normalisation": 4,
    "reductions": 8,
    "sorting": 2,
    "selection": 3,
    "indexing": 6,
    "joining": 5,
    "resampling": 5,
    "products": 4,
    "sequences": 4,
    "losses": 3,
    "creation": 3,
    "constants": 1,
    "views": 8,
    "edits": 4,
    "sizes": 2,
    "branches": 1,
    "infinities": 2,
    "unruled": 1,
}
# How often a program of each profile draws from each family.
PROFILES = {
    "rules": _GENERAL,
    "views": {"views": 10, "edits": 10, "copies": 4, "constants": 2, "branches": 1, "unruled": 0.5},
    "sizes": {**_GENERAL, "sizes": 40, "branches": 25, "creation": 15, "edits": 12, "views": 16},
    "infinities": {**_GENERAL, "infinities": 35, "reductions": 20},
    "training": {**_GENERAL, "batch_norm": 50, "convolution": 15, "branches": 6, "unruled": 4},
}
