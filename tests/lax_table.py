"""One expression for each use of `lax`, which runs as it stands with JAX's module or Nabla's."""
# ruff: noqa: E501

import re

import numpy as np

SMOOTH = """
lax.abs(x), lax.neg(x), lax.square(x), lax.integer_pow(x, 3), lax.integer_pow(u, -2), lax.sign(x)
lax.add(x, y), lax.sub(x, y), lax.mul(x, 2.0), lax.div(x, u), lax.rem(3 * x, y), lax.pow(u, y)
lax.max(x, y), lax.min(x, y), lax.atan2(x, y), lax.reciprocal(u), lax.clamp(-u, x, 0.5)
lax.sqrt(u), lax.rsqrt(u), lax.cbrt(x), lax.exp(x), lax.exp2(x), lax.expm1(x), lax.logistic(x)
lax.log(u), lax.log1p(u), lax.sin(x), lax.cos(x), lax.tan(u), lax.asin(u), lax.acos(u), lax.atan(x)
lax.sinh(x), lax.cosh(x), lax.tanh(x), lax.asinh(x), lax.acosh(u + 1), lax.atanh(u)
lax.erf(x), lax.erfc(x), lax.erf_inv(u), lax.lgamma(u), lax.digamma(u), lax.polygamma(1.0, u)
lax.real(lax.div(lax.complex(x, y), lax.integer_pow(lax.complex(u, x), 2))), lax.imag(lax.cumprod(lax.conj(lax.complex(x, y)), 1))
lax.select(x > 0, x, y), lax.select(True, x, y), lax.select_n(k % 3, x, y, u), lax.select_n(x > y, x, u)
lax.broadcast(v, (2,)), lax.broadcast_to_rank(v, 3), lax.full((2,), v[0]), lax.full_like(x, v[1])
lax.broadcast_in_dim(x[:, :1], (3, 2, 5), (0, 2)), lax.broadcast_in_dim(x, (3, 1, 4), (0, 2))
lax.reshape(x, (2, 6), (1, 0)), lax.transpose(t, (2, 0, 1)), lax.rev(t, (2, 0)), lax.collapse(t, 1)
lax.squeeze(x[:1], (0,)), lax.expand_dims(x, (0, -1)), lax.concatenate([x, y], 1), lax.tile(x, (2, 1))
lax.split(x, (1, 0, 3), 1), lax.stack([x, y], 1), lax.unstack(x, 1)
lax.slice(t, (0, 1, 0), (2, 3, 4), (1, 1, 3)), lax.slice_in_dim(v, -4, None, 2), lax.index_in_dim(x, -1, 1, False)
lax.pad(x, v[0], [(1, 2, 1), (-1, -2, 2)]), lax.pad(v, 0.0, [(-2, 3, 0)]), lax.pad(v[:0], 1.0, [(1, 1, 2)])
lax.dynamic_slice(x, (i[0], i[1]), (2, 2)), lax.dynamic_slice(x, (9, -1), (2, 3)), lax.dynamic_slice(x, (-9, 1), (3, 4))
lax.dynamic_slice(v, (i[1],), (2,), allow_negative_indices=False), lax.dynamic_slice(x, (1, 1), (0, 2))
lax.dynamic_slice_in_dim(t, i[2], 2, 2), lax.dynamic_index_in_dim(x, i[1], 1, False)
lax.dynamic_update_slice(x, y[:2, :2], (i[2], i[1])), lax.dynamic_update_slice(x, y, (1, 1))
lax.dynamic_update_slice_in_dim(x, y[:, :2], i[0], 1), lax.dynamic_update_index_in_dim(x, y[0], i[1], 0)
lax.index_take(t, (i, i + 1), (0, 2))
(lambda a: lax.custom_root(lambda r: r * r - a, a, lambda f, r: lax.sqrt(a), lambda g, b: b / g(a**0)))(u)
lax.gather(x, i[:, None], G((1,), (0,), (0,)), (1, 4), mode="clip")
lax.gather(t, pairs, G((0, 2), (1,), (2, 1)), (2, 1, 2), mode="fill", fill_value=7)
lax.gather(t, pairs, G((1, 2, 3), (), (0, 2)), (2, 2, 3), mode=lax.GatherScatterMode.CLIP)
lax.gather(t, k.T[:, :, None], G((1,), (2,), (2,), (1,), (1,)), (2, 1, 1), mode="clip")
lax.scatter(x, i[:3, None], y, S((1,), (0,), (0,))), lax.scatter(v, i[:2, None], v[3:5], S((), (0,), (0,)), mode="clip")
lax.scatter_add(x, pairs, t.reshape(4, 2, 3), S((1, 2), (), (0, 1)))
lax.scatter_sub(x, pairs, t.reshape(2, 4, 3), S((0, 2), (), (1, 0)), mode="clip")
lax.scatter_add(x, k[:, :, None], y, S((), (1,), (1,), (0,), (0,)))
lax.scatter_mul(x, i[:3, None], y, S((1,), (0,), (0,)), unique_indices=True)
lax.scatter_min(v, k[..., None], x, S((), (0,), (0,))), lax.scatter_max(v, k[..., None], x, S((), (0,), (0,)))
lax.dot(x, y.T), lax.dot(v, v, precision=lax.Precision.HIGHEST), lax.batch_matmul(t, t.mT)
lax.dot_general(t, x, (((2,), (1,)), ((1,), (0,)))), lax.dot_general(x, v, (((), ()), ((), ())))
lax.dot_general(t, t, (((2, 0), (2, 0)), ((), ())), "highest")
lax.conv(im, w, (1, 2), "SAME"), lax.conv_with_general_padding(im, w, (1, 1), [(1, -1), (0, 2)], (2, 1), (1, 2))
lax.conv_general_dilated(im, w[:, :2], (2, 1), "SAME_LOWER", feature_group_count=2)
lax.conv_general_dilated(im, w, (1, 1), "VALID", batch_group_count=2), lax.conv(im[..., :1], w, (1, 1), "VALID")
lax.conv_general_dilated(im.transpose(3, 2, 1, 0), w.transpose(3, 2, 1, 0), (2, 1), "SAME", None, (1, 2), ("WHCN", "WHIO", "NHWC"))
lax.conv_general_dilated(im, w[:, :2], (1, 1), [(4, -1), (0, 1)], (2, 3), None, None, 2)
lax.conv_with_general_padding(im, w, (2, 1), [(0, 1), (1, 0)], (2, 2), None)
lax.conv(im[..., 0], w[..., 0], (2,), "SAME"), lax.conv(x, y, (), "VALID")
lax.conv(im.reshape(2, 4, 1, 5, 2, 3), w.reshape(6, 4, 1, 3, 1, 2), (1, 2, 1, 1), "SAME")
lax.conv_transpose(im.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0), (2, 3), "SAME")
lax.conv_transpose(im, w[:4], (4, 2), "VALID", (1, 2), ("NCHW", "OIHW", "NCHW"), True)
lax.conv_general_dilated_patches(im, (2, 3), (2, 2), "SAME", dimension_numbers=("NCHW", "OIHW", "NHWC"))
lax.conv_general_dilated_local(t, im.reshape(-1)[:90].reshape(5, 6, 3), (1,), "VALID", (2,))
lax.reduce_sum(t, (0, 2)), lax.reduce_prod(x, (1,)), lax.reduce_max(t, (1,)), lax.reduce_min(x, (0, 1))
lax.reduce(t, 0.0, lax.add, (2, 0)), lax.reduce(x, -np.inf, lax.max, (1,))
lax.reduce(x, 0.0, lambda a, b: a + b + a * b, (1,))
lax.reduce((x, y), (-np.inf, 0.0), lambda a, b: (lax.max(a[0], b[0]), lax.select(a[0] > b[0], a[1], b[1])), (1,))
lax.reduce_window(im, 0.0, lax.add, (1, 1, 2, 3), (1, 2, 2, 1), "SAME")
lax.reduce_window(x, 0.0, lax.add, (2, 2), (1, 2), [(1, 0), (2, 1)], (2, 1), (1, 2))
lax.reduce_window(im, -np.inf, lax.max, (1, 1, 3, 2), (1, 1, 2, 2), "SAME"), lax.reduce_window(v, np.inf, lax.min, (3,), (1,))
lax.reduce_window(x.reshape(2, 6), np.inf, lax.min, (2, 9), (1, 2), "SAME"), lax.reduce_window(x.reshape(12), -np.inf, lax.max, (9,), (2,))
lax.cumsum(x, 1, True), lax.cumprod(x, 1, True), lax.cummax(v), lax.cummin(x, 1, True), lax.cumlogsumexp(v)
lax.sort(x, 0), lax.sort((k % 2, k // 3, x), num_keys=2), lax.sort_key_val(y, x), lax.top_k(x, 2), lax.top_k(x, 2, axis=0)
lax.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (u, x), axis=1)
lax.associative_scan(lambda a, b: a @ b, im[0, 0, :, :4].reshape(5, 2, 2), reverse=True)
lax.map(lambda r: r["a"] @ r["b"], {"a": x, "b": y}), lax.map(lax.sin, v, batch_size=3), lax.map(lax.cos, v, batch_size=0)
lax.scan(lambda c, r: (lax.sin(c) * r, c.sum()), y[0], x, reverse=True, unroll=2)
lax.fori_loop(1, 4, lambda n, c: lax.sin(c) * v[n], x, unroll=True)
lax.cond(v[0] > 0, lax.sin, lax.exp, x), lax.switch(i[2], [lax.sin, lax.cos], operand=x)
"""
# Steps, integers, and ties that JAX differentiates in its own way.
ROUGH = """
lax.floor(x), lax.ceil(x), lax.round(h), lax.round(h, lax.RoundingMethod.TO_NEAREST_EVEN), lax.is_finite(1 / h)
lax.eq(k, I(1)), lax.ne(k, I(1)), lax.lt(x, y), lax.le(k, I(1)), lax.gt(x, y), lax.ge(k, I(1)), lax.nextafter(x, y)
lax.div(n, n[::-1]), lax.rem(n, n[::-1]), lax.div(n, I(3)), lax.rem(n, I(-3)), lax.div(b, b[::-1]), lax.rem(b, b[::-1])
lax.bitwise_and(n, I(5)), lax.bitwise_or(n, I(5)), lax.bitwise_xor(n, I(5)), lax.bitwise_not(n), lax.clamp(I(-1), k, I(2))
lax.shift_left(n, I(3)), lax.shift_right_logical(n, n), lax.shift_right_arithmetic(b, b % 9)
lax.population_count(n), lax.clz(n), lax.clz(b), lax.convert_element_type(3 * x, "int32")
lax.bitcast_convert_type(n, "uint8"), lax.bitcast_convert_type(b.reshape(2, 4), "int32"), lax.bitcast_convert_type(h, "int8")
lax.iota("int32", 3), lax.broadcasted_iota("float32", (2, 3), 1), lax.full_like(x, 2, "int8", (2,)), 0 * lax.empty((2,), "int8")
lax.reduce_and(k, (0,)), lax.reduce_or(k > 2, (1,)), lax.reduce_xor(k, (0, 1)), lax.reduce_sum(b, (0,)), lax.cumsum(b)
lax.argmax(x, 1, "int32"), lax.argmin(k, 0, "uint8"), lax.top_k(k, 3), lax.sort(h / h * h), lax.cummax(k, 1)
lax.dot(b, b, preferred_element_type="int32"), lax.dot(k > 0, k.T > 2), lax.stop_gradient(x) * y
lax.reduce(x, 5.0, lax.add, (0,)), lax.reduce(x[:0], 1.0, lax.mul, (0,)), lax.reduce_window(v, 0.0, lax.add, (9,), (1,))
lax.reduce_window(k, I(-99), lax.max, (2, 2), (1, 1), "SAME"), lax.reduce_window(x, 1.0, lax.mul, (2, 3), (1, 1), "SAME")
lax.gather(k, i[:, None], G((1,), (0,), (0,)), (1, 4), mode="fill"), lax.gather(v, i[:, None], G((), (0,), (0,)), (1,), mode="fill")
lax.reduce_window(h / h, -np.inf, lax.max, (2,), (1,))
lax.reduce_max(x[:0], (0,)), lax.reduce_min(k[:, :0], (1,)), lax.while_loop(lambda c: c.sum() < 40, lambda c: c * 2, u)
"""
SMOOTH, ROUGH = SMOOTH.strip().splitlines(), ROUGH.strip().splitlines()


def inputs(seed, dtype="float64"):
    rng = np.random.default_rng(seed)
    shapes = {"x": (3, 4), "y": (3, 4), "v": (7,), "t": (2, 3, 4), "im": (2, 4, 5, 6)}
    floats = {
        name: rng.normal(size=shape) for name, shape in (shapes | {"w": (6, 4, 3, 2)}).items()
    }
    floats["u"] = rng.uniform(0.2, 0.8, (3, 4))
    floats["h"] = np.array(
        [-2.5, -0.5, 0, 0.5, 1.5, 2.5, np.nextafter(0.5, 0, dtype=dtype), 8388609]
    )
    integers = {
        "i": [[1, -2, 9, 2], [2, 1, -1, 0]][seed],
        "k": rng.integers(-1, 6, (3, 4)),
        "pairs": rng.permutation([[0, 1], [1, 0], [2, 5], [-1, 1]]),
        "n": np.roll([-(2**31), 7, -7, 0, 2, -2, 33, -1], seed),
    }
    return (
        {name: x.astype(dtype) for name, x in floats.items()}
        | {name: np.array(x, "int32") for name, x in integers.items()}
        | {"b": np.roll(np.array([0, 1, 7, 128, 200, 255, 3, 16], "uint8"), seed)}
    )


NAMES = list(inputs(0))


def used(case, values):
    return {name: values[name] for name in NAMES if re.search(rf"(?<![\w.]){name}\b", case)}


def function(case, lax):
    """From a dict of inputs to a flat list of results."""
    space = {
        "lax": lax,
        "np": np,
        "I": np.int32,
        "G": lax.GatherDimensionNumbers,
        "S": lax.ScatterDimensionNumbers,
    }
    flat = lambda x: [z for y in x for z in flat(y)] if isinstance(x, (tuple, list)) else [x]
    return lambda values: flat(eval(case, space | values))
