"""Seeded random JAX programs of shapes, indices, reductions and loops, for the compiler's tests."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

DTYPES = [
    np.dtype(name)
    for name in ["float64", "float32", "int32", "bool", "int64", "uint32", "int8", "uint8", "int16", "uint16", "uint64"]
]
# Small enough for values, and large enough for loops, whole vectors and tiles with a rest.
SIZES = [1, 2, 2, 3, 3, 5, 8, 11, 17, 37]


def awkward(dtype):
    if dtype.kind == "f":
        large = [127.5, 255.9, 2.0**31, -(2.0**31), 2.0**32, 2.0**63, -(2.0**64), 1e10]
        return np.array([0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 3, np.inf, -np.inf, np.nan, *large], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    limits = np.iinfo(dtype)
    ends = np.array([limits.min, limits.min + 1, limits.max], dtype)
    return np.concatenate([np.array([0, 1, -1, 2, -3, 7, limits.bits - 1, limits.bits, 100]).astype(dtype), ends])


class Maker:
    """Makes new arrays from a pool of earlier ones, so that some are used several times and some not at all."""

    def __init__(self, rng, pool, indices, depth=0):
        self.rng, self.pool, self.indices, self.depth = rng, list(pool), list(indices), depth

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def shape(self):
        shape = self.rng.choice(SIZES, self.rng.integers(1, 4))
        return tuple(shape.tolist()) if shape.prod() < 1000 else self.shape()

    def array(self, numeric=False):
        x = self.pick([x for x in self.pool[-12:] + self.pool[:3] if x.ndim and 0 < x.size < 2000])
        return x.astype(np.int32) if numeric and x.dtype == bool else x

    def like(self, shape, dtype):
        same = [x for x in self.pool if x.shape == tuple(shape)]
        return tamed(self.pick(same) if same else jnp.resize(self.array(), tuple(shape))).astype(dtype)

    def index(self, shape=()):
        """Shared, a run's own or constant, and often out of range."""
        return self.pick(self.indices) + self.rng.integers(-1, 3, shape).astype(np.int32)

    def axis(self, x):
        return int(self.rng.integers(x.ndim))

    def extend(self, pieces):
        for piece in pieces:
            self.pool += map(tamed, jax.tree.leaves(piece(self)))

    def body(self):
        """A function of the carry, and of anything outside it."""
        seed = self.rng.integers(2**32)

        def function(carry, counter):
            inner = Maker(np.random.default_rng(seed), [*self.pool, *carry], [*self.indices, counter], self.depth + 1)
            inner.extend(inner.pick(PIECES[: None if self.depth < 1 else -len(CONTROL)]) for _ in range(2))
            news = []
            for x in carry:
                row, other = inner.index(), inner.like(x.shape, x.dtype)
                news.append(
                    inner.pick(
                        [
                            x.at[row].set(other[0]),
                            jnp.where(x > other, other, x[::-1]),
                            x ^ other if x.dtype.kind != "f" else tamed(x + other),
                        ]
                    )
                )
            return news

        return function

    def carry(self):
        return [self.array() for _ in range(2)]


def tamed(x):
    """Floats stay small, so that all sums and products are exact."""
    return jnp.where(jnp.isfinite(x), jnp.clip(x, -3, 3), x) if x.dtype.kind == "f" else x


def arithmetic(m):
    x = m.array(numeric=True)
    y, z = m.like(x.shape[-1:], x.dtype), m.like(x.shape, x.dtype)
    return x * y + z, z - x * x, x * z - y, jnp.where(x > y, z, x)


def rearranged(m):
    x = m.array()
    turned = x.transpose(m.rng.permutation(x.ndim))
    return turned.reshape(x.shape) == x, jnp.flip(turned, m.axis(x)), lax.reshape(x, (x.size,), range(x.ndim)[::-1])


def broadcast(m):
    x = m.array()
    count = jnp.arange(x.shape[-1], dtype=np.int32)
    return jnp.tile(x, 2), jnp.broadcast_to(x[..., None, :], (*x.shape[:-1], 3, x.shape[-1])), x[None][0] > count


def sliced(m):
    x = m.array()
    return x[1::2], x[..., 1:], x[len(x) // 2], jnp.split(x, [1], m.axis(x)), jnp.unstack(x[:3])


def joined(m):
    x = m.array()
    y = m.like(x.shape, x.dtype)
    return jnp.concatenate([x, y[:0].reshape(0, *x.shape[1:]), y]), jnp.stack([y, x], m.axis(x))


def padded(m):
    x = m.array()
    sides = [(int(m.rng.integers(-1, 3)), int(m.rng.integers(3)), int(m.rng.integers(2))) for _ in x.shape]
    return lax.pad(x, m.like((), x.dtype), sides)


def empty(m):
    x = m.array(numeric=True)
    nothing = x[:0]
    scanned = lax.scan(lambda total, row: (total + row, row), x[0], nothing)
    return (
        nothing + 1,
        nothing.sum(0),
        nothing.prod(),
        (nothing > 0).all(),
        scanned,
        jnp.tensordot(nothing, jnp.ones(0, x.dtype), (0, 0)),
    )


def dynamic_slice(m):
    x = m.array()
    sizes = [m.pick([1, size, (size + 1) // 2]) for size in x.shape]
    return lax.dynamic_slice(x, [m.index() for _ in sizes], sizes), x[m.index()]


def dynamic_update(m):
    x = m.array()
    new = m.like([m.pick([1, size, (size + 1) // 2]) for size in x.shape], x.dtype)
    once = lax.dynamic_update_slice(x, new, [m.index() for _ in x.shape])
    return lax.dynamic_update_slice(once, new, [m.index() for _ in x.shape])


def gathered(m):
    x = m.array()
    rows, columns = m.index(m.pick([(3,), (2, 9)])), m.index((*x.shape[:-1], 2))
    return x.at[rows].get(mode="clip"), x.at[..., rows].get(mode="fill"), jnp.take_along_axis(x, columns, -1)


def scattered(m):
    x = m.array(numeric=True)
    rows, mode = m.index((m.pick([2, 19]),)), m.pick(["drop", "clip"])
    new = m.like((len(rows), *x.shape[1:]), x.dtype)
    at, distinct = x.at[rows], x.at[..., jnp.abs(m.index()) + np.arange(2)]
    return (
        [getattr(at, name)(new, mode=mode) for name in ("add", "subtract", "max", "min")],
        x.at[rows[:2]].multiply(new[:2], mode=mode),
        distinct.set(m.like((*x.shape[:-1], 2), x.dtype), mode="drop"),
        jax.vmap(lambda row, index: jnp.ravel(row).at[index].add(1))(x, m.index((len(x),))),
    )


def reduced(m):
    x = m.array(numeric=True)
    axes = tuple(m.rng.permutation(x.ndim)[: m.rng.integers(1, x.ndim + 1)].tolist())
    bits = x.astype(np.int32)
    return (
        [function(x, axes) for function in (jnp.sum, jnp.max, jnp.min)],
        (x * m.like(x.shape[-1:], x.dtype)).sum(axes),
        jnp.sign(x).prod(axes),
        [function(bits, axes) for function in (lax.reduce_and, lax.reduce_or, lax.reduce_xor)],
        (x > 0).any(axes),
    )


def searched(m):
    x = m.array()
    return x.argmax(m.axis(x)), x.argmin(m.axis(x))


def accumulated(m):
    x = m.array(numeric=True)
    axis, reverse = m.axis(x), bool(m.rng.integers(2))
    return [f(x, axis, reverse) for f in (lax.cumsum, lax.cummax, lax.cummin)], lax.cumprod(jnp.sign(x), axis)


def contracted(m):
    x = m.array()
    y = m.like((x.shape[-1], m.pick(SIZES)), x.dtype)
    return (
        x @ y,
        jnp.einsum("a...,a...->a", x, m.like(x.shape, x.dtype)),
        jnp.tensordot(x[:, None], y[:1, :2].repeat(len(x), 0), (0, 0)),
    )


def ordered(m):
    x = m.array(numeric=True)[..., :17]
    keys = [x, m.like(x.shape, np.int32), m.like(x.shape, np.float32)]
    return lax.sort(keys, num_keys=2), jnp.argsort(x, -1)


def called(m):
    x = m.like(m.array().shape, float)
    row, rows = m.index(), m.index((3,))

    def total(y):
        return (y * y[::-1]).sum() + (lax.dynamic_index_in_dim(y, row) ** 2).sum() + y[row].sum() + y[rows].sum()

    return jax.checkpoint(jax.nn.relu)(lax.optimization_barrier(x)), jax.grad(total)(x)


def scanned(m):
    carry = m.carry()
    body, rows = m.body(), m.index((m.pick([1, 3, 40]),))

    def step(carry, row):
        return (new := body(carry, row)), new[0][0]

    return lax.scan(step, carry, rows, reverse=bool(m.rng.integers(2)))


def looped(m):
    carry = m.carry()
    body, trips = m.body(), m.pick(m.indices[:2]) % 5
    return lax.while_loop(lambda c: c[0] < trips, lambda c: (c[0] + 1, body(c[1], c[0])), (np.int32(0), carry))


def branched(m):
    carry, index = m.carry(), m.index()
    branches = [m.body(), lambda carry, _: carry, m.body()]
    return lax.switch(index, branches, carry, index)


CONTROL = [scanned, looped, branched]
PIECES = [arithmetic, rearranged, broadcast, sliced, joined, padded, empty, dynamic_slice, dynamic_update, gathered]
PIECES += [scattered, reduced, searched, accumulated, contracted, ordered, called, *CONTROL]


def random_program(seed):
    """A function, its arguments, and which of them have a first axis for the runs."""
    rng = np.random.default_rng(seed)
    runs, shapes = int(rng.choice([1, 3, 7, 13, 19, 35])), Maker(rng, [], [])
    batched = [True, False, True, False, bool(rng.integers(2))]
    arrays = [rng.integers(-3, 12, (runs,)).astype(np.int32), np.array(rng.integers(1, 5), np.int32)]
    for own, dtype in zip(batched[2:], [DTYPES[seed % len(DTYPES)], DTYPES[seed % 2], DTYPES[0]], strict=True):
        values = rng.integers(-3, 4, (runs,) * own + shapes.shape()).astype(dtype)
        if dtype.kind == "f":
            special = rng.choice(np.array([np.nan, np.inf, -np.inf, -0.0], dtype), values.shape)
            values = np.where(rng.random(values.shape) < 0.01, special, values)
        arrays.append(values)

    def function(own, shared, *pool):
        maker = Maker(np.random.default_rng(seed), pool, [own, shared, jnp.int32(1)])
        maker.extend([PIECES[seed % len(PIECES)], maker.pick(PIECES), CONTROL[seed % 3], maker.pick(PIECES)])
        return [x for x in maker.pool if maker.rng.random() < 0.7] + maker.pool[-1:]

    return function, arrays, batched
