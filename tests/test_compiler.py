"""Generated code means what `jax.vmap` means. These tests call the compiler itself, so XLA cannot stand in for it."""

import functools
import itertools

import emulated_gpu
import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import pytest
from emulated_gpu import Address
from jax import lax
from random_programs import DTYPES, awkward, random_program

from jaxmal.backend import before, driver, gpu
from jaxmal.backend.compiler import elementwise, emitter, indexing
from jaxmal.backend.compiler.analysis import operations_within, simplify
from jaxmal.backend.compiler.instructions import UnsupportedError
from jaxmal.backend.compiler.kernel import source
from jaxmal.backend.compiler.operations import Translation
from jaxmal.backend.gpu import GpuKernel
from jaxmal.backend.machine import address_of
from jaxmal.backend.native import Kernel, optimised
from jaxmal.core.placement import on_the_cpu

GPU = "a thread each"
LANES = [1, 4, 8, 16, GPU]
GUARD = 64


def translated(function, arrays, batched):
    types = [jax.ShapeDtypeStruct(a.shape[own:], a.dtype) for a, own in zip(arrays, batched, strict=True)]
    closed = jax.make_jaxpr(lambda *given: function(*given))(*types)
    simplify(translation := Translation(closed, batched))
    return translation, closed.out_avals


def on_gpu(translation, arrays, batched, spans, total):
    """Or on its emulation, where each thread's IR runs on the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        if jax.default_backend() != "gpu":
            emulated_gpu.replace_driver(patch)
        kernel, rows = GpuKernel(translation, 2**30), jnp.arange(total, dtype=np.int32)
        workspace = [jnp.full(each.shape, 0xAB, each.dtype) for each in kernel.workspace(total)]
        inputs, results = jax.block_until_ready(([*map(jnp.array, arrays)], [*map(jnp.array, spans)], rows, workspace))[
            :2
        ]
        guarded = [Address(driver.device_address(each) + GUARD) for each in results]
        stream = driver.Stream(0)
        kernel(
            stream, inputs, [rows if own else None for own in batched], guarded + workspace, total, gpu._signals(1)[0]
        )
        for target, array in zip(arrays + spans, inputs + results, strict=True):
            stream.copy(address_of(target), driver.device_address(array), target.nbytes)
        stream.wait()


def compiled(function, arrays, batched, lanes):
    """The results lie between guards, which show a write out of bounds. The inputs have to stay as they are."""
    total, copies = len(arrays[batched.index(True)]), [np.array(array) for array in arrays]
    translation, types = translated(function, arrays, batched)
    spans = [np.full(2 * GUARD + total * each.size * each.dtype.itemsize, 0xAB, np.uint8) for each in types]
    outputs = [span[GUARD:-GUARD].view(a.dtype).reshape(total, *a.shape) for span, a in zip(spans, types, strict=True)]
    if lanes == GPU:
        on_gpu(translation, copies, batched, spans, total)
    else:
        Kernel(translation, lanes)(copies, [np.arange(total) if b else None for b in batched], outputs, total, "run")
    assert all((span[:GUARD] == 0xAB).all() and (span[-GUARD:] == 0xAB).all() for span in spans)
    assert all(copy.tobytes() == array.tobytes() for copy, array in zip(copies, arrays, strict=True))
    return outputs


def oracle(function, arrays, batched):
    mapped = jax.jit(jax.vmap(function, [0 if own else None for own in batched]))
    with on_the_cpu():
        return jax.tree.leaves(mapped.lower(*arrays).compile({"xla_backend_optimization_level": 0})(*arrays))


def assert_same(got, expected, ulps=0, signed_zeros=True):
    expected = np.asarray(expected)
    assert got.dtype == expected.dtype
    if got.dtype.kind != "f":
        np.testing.assert_array_equal(got, expected, strict=True)
        return
    np.testing.assert_allclose(got, expected, rtol=ulps * np.finfo(got.dtype).eps, atol=0, strict=True)
    if signed_zeros:
        np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


def check(function, arrays, batched, lanes=LANES, **options):
    expected = oracle(function, arrays, batched)
    for count in lanes:
        for number, pair in enumerate(zip(compiled(function, arrays, batched, count), expected, strict=True)):
            try:
                assert_same(*pair, **options)
            except AssertionError as error:
                raise AssertionError(f"result {number} in {count} lanes") from error


EXACT = {
    "fiub": [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lax.max, lax.min]
    + [lambda x, y, dtype=dtype: lax.convert_element_type(x, dtype) for dtype in DTYPES],
    "fiu": [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lambda x, y: lax.clamp(y, x, -y)]
    + [lambda x, y, f=f: f(x) for f in (lax.neg, lax.sign, lax.square, lambda x: lax.integer_pow(x, 3))]
    + [lambda x, y: lax.bitcast_convert_type(x, f"u{x.dtype.itemsize}")]
    + [lambda x, y, p=p: p.bind(x, y) for p in (lax.eq_to_p, lax.lt_to_p, lax.le_to_p)]
    + [lambda x, y: lax.select_n((x > 0).astype(np.int32) + (y > 0), x, y, -x)]
    + [lambda x, y, f=f: f(jnp.stack([x, y, -x * 0, y])) for f in (jnp.max, jnp.min, jnp.argmax, jnp.argmin)],
    "fi": [lambda x, y: lax.abs(x)],
    "f": [lambda x, y, f=f: f(x) for f in (lax.floor, lax.ceil, lax.round, jnp.round, lax.is_finite, lax.sqrt)]
    + [lambda x, y: jnp.sort(jnp.stack([x, y, -x])), lambda x, y: jnp.argsort(jnp.stack([x, y, -x]))],
    "iub": [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lambda x, y: ~x],
    "iu": [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
    + [lambda x, y: lax.clz(x), lambda x, y: lax.population_count(x)],
}
ROUNDED = [lax.exp, lax.log, lax.logistic, lax.rsqrt, lambda x: lax.integer_pow(x, -2)]
IN_LIBM = "acos acosh asin asinh atan atanh cbrt cos cosh erf erfc exp2 expm1 log1p sin sinh tan tanh"


def exact(x, y):
    return [function(x, y) for kinds, own in EXACT.items() if x.dtype.kind in kinds for function in own]


def rounded(x, y):
    functions = [*ROUNDED, *(getattr(lax, name) for name in IN_LIBM.split())]
    return [*(function(x) for function in functions), lax.pow(x, y), lax.atan2(x, y)]


def all_pairs(values):
    return [each.ravel() for each in np.meshgrid(values, values)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_pair_of_awkward_values(dtype):
    check(exact, all_pairs(awkward(dtype)), [True, True])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_folded_constants_give_what_variables_do(dtype):
    values = awkward(dtype)
    x, y = np.random.default_rng(0).choice(values, (2, 12))
    expected = oracle(exact, [x, y], [True, True])

    def function(_):
        return [jnp.stack(each) for each in zip(*map(exact, jnp.asarray(x), jnp.asarray(y)), strict=True)]

    for got, wanted in zip(compiled(function, [np.zeros(1)], [True], 1), expected, strict=True):
        assert_same(got[0], wanted, signed_zeros=False)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_that_round(dtype):
    values = np.array([0, -0.0, 0.3, -0.3, 1, -1, 2.5, -2.5, 7, np.inf, -np.inf, np.nan], dtype)
    check(rounded, all_pairs(values), [True, True], [1, 8, GPU], ulps=16)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "log"])
def test_exp_and_log_are_within_two_ulp_over_their_whole_range(name, dtype):
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    ends = np.log([float(limits.tiny), float(limits.max)])
    anywhere = rng.integers(2**limits.bits, size=10**6, dtype=f"u{limits.bits // 8}").view(dtype)
    edges = np.array([*ends, 1, 0.5**0.5, 2**0.5, np.log(2) / 2, limits.max / 1.001, limits.tiny * 1.001], dtype)
    nearby = (edges.view(f"i{limits.bits // 8}")[:, None] + np.arange(-2000, 2000, dtype=np.int32)).view(dtype)
    x = np.concatenate([anywhere, rng.uniform(*ends, 10**6), rng.uniform(0, 2, 10**6), nearby.ravel()], dtype=dtype)
    (got,) = compiled(getattr(lax, name), [x], [True], 8)
    with np.errstate(all="ignore"):
        truth = getattr(np, name)(np.where(abs(x) < limits.tiny, 0, x).astype(np.longdouble))
        truth = np.where(abs(truth) < limits.tiny, 0, truth)
        nearest = truth.astype(dtype)
    ordinary = np.isfinite(nearest) & (nearest != 0)
    np.testing.assert_array_equal(got[~ordinary], nearest[~ordinary])
    assert (abs(got[ordinary] - truth[ordinary]) / np.spacing(np.nextafter(abs(nearest[ordinary]), 0))).max() <= 2


SEEDS = range(48)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs(seed):
    """Their floats are small whole numbers, infinities and NaN, so the order of a sum cannot matter."""
    check(*random_program(seed), [LANES[seed % 4], LANES[(seed + 1 + seed // 4 % 3) % 4], GPU], signed_zeros=False)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_random_programs_in_compact_code(seed, monkeypatch):
    monkeypatch.setitem(globals(), "Translation", functools.partial(Translation, compact=True))
    check(*random_program(seed), [1, LANES[1 + seed % 3]], signed_zeros=False)


def test_every_primitive_of_the_compiler_is_among_those_tested():
    pair = [np.zeros(1)] * 2
    programs = [(exact, [np.zeros(1, dtype)] * 2, [True] * 2) for dtype in "fi"] + [(rounded, pair, [True] * 2)]
    programs += [
        (lambda x, y: [before(x, y), jax.grad(lambda x: jnp.sin(x) + x)(x), lax.empty((), float)], pair, [True] * 2)
    ]
    seen = set()
    for program in programs + list(map(random_program, SEEDS)):
        translation = translated(*program)[0]
        seen |= {op.name for block in (translation.shared, translation.run) for op in operations_within(block)}
    only_in_newer_jax = {"fmuladd", "log2", "one_minus_square", "polynomial"}
    assert {*elementwise.FUNCTIONS, *emitter.RULES, *indexing.UPDATES} - seen - only_in_newer_jax == set()


def test_primitives_that_newer_versions_of_jax_add():
    x = np.random.default_rng(0).uniform(0.1, 0.9, (9, 4))
    check(lambda x: [jnp.polyval(x, x), jnp.log2(x), jax.grad(lambda x: jnp.tanh(x).sum())(x)], [x], [True], ulps=16)


@pytest.mark.parametrize("shape", [(1, 1), (4, 4), (3, 5), (6, 2), (2, 13, 13)])
def test_lu_pivots_as_lapack_does(shape):
    matrices = np.random.default_rng(0).normal(size=(9, *shape))
    matrices[0, ..., 0] = 0
    for lanes in LANES:
        found = compiled(lax.linalg.lu, [matrices], [True], lanes)
        for got, expected in zip(found, oracle(lax.linalg.lu, [matrices], [True]), strict=True):
            np.testing.assert_allclose(got, expected, 1e-12, 1e-13, strict=True)


def test_the_branch_for_a_cpu_is_taken():
    def function(x):
        return jnp.diagonal(x), lax.platform_dependent(x, tpu=jnp.sin, cpu=jnp.negative, default=jnp.cos)

    check(function, [np.random.default_rng(0).random((5, 3, 3))], [True])


def test_linear_solves_and_their_gradients():
    def function(a, b):
        names = "left_side", "lower", "transpose_a", "unit_diagonal"
        options = [dict(zip(names, flags, strict=True)) for flags in itertools.product([False, True], repeat=4)]
        solved = [lax.linalg.triangular_solve(a, b if each["left_side"] else b.T, **each) for each in options]
        solved += [jnp.linalg.cholesky(a @ a.T + 1), jnp.isnan(jnp.linalg.cholesky(-a @ a.T)).any()]
        solved.append(jax.scipy.linalg.lu_solve(jax.scipy.linalg.lu_factor(a), b))
        return *solved, jnp.linalg.inv(a), jnp.linalg.det(a), jax.grad(lambda a: jnp.linalg.solve(a, b)[0, 1])(a)

    rng = np.random.default_rng(0)
    arrays = [rng.random((11, 9, 9)) + 2 * np.eye(9), rng.random((9, 2))]
    for lanes in 1, 8, GPU:
        found = compiled(function, arrays, [True, False], lanes)
        for got, expected in zip(found, oracle(function, arrays, [True, False]), strict=True):
            np.testing.assert_allclose(got, expected, 1e-11, 1e-13, strict=True)


@pytest.mark.parametrize("shape", [(3, 2), (40,), (6, 15), (30, 15), (12, 41)])
def test_a_table_is_read_before_and_after_its_update(shape):
    def function(table, rows):
        def step(carry):
            count, table, total = carry
            row = rows[count]
            new = table.at[row].add(table[row - 1] + 1)
            return count + 1, new, total + table[row] - 2 * new[row] + new[rows[0]]

        final = lax.while_loop(lambda carry: carry[0] < rows[-1] % 7, step, (0, table, 0 * table[0]))
        return *final, table, final[1].at[rows[1]].set(0)

    rng = np.random.default_rng(0)
    arrays = [rng.integers(5, size=(21, *shape)).astype(float), rng.integers(-2, shape[0] + 2, (21, 7))]
    check(function, arrays, [True, True])
    check(function, [arrays[0][0], arrays[1]], [False, True], [8, GPU])


def test_tables_that_swap_places_or_share_a_start():
    def function(table, trips):
        def step(_, carry):
            a, b, c, d = carry
            return b, a.at[trips].add(1), c[::-1] + d, d * 2 - c

        return lax.fori_loop(0, trips, step, (twice := 2 * table, twice, twice, table))

    rng = np.random.default_rng(0)
    check(function, [rng.integers(5, size=(11, 100)).astype(float), rng.integers(6, size=11)], [True, True])


def test_a_lane_that_has_left_a_loop_does_not_hold_up_an_inner_one():
    def function(count):
        def step(left):
            # It would never end for a negative count.
            return lax.while_loop(lambda i: i != left, lambda i: i + 1, 0 * left) - 2

        return lax.while_loop(lambda left: left > 0, step, count)

    for lanes in LANES:
        np.testing.assert_array_equal(compiled(function, [np.arange(19)], [True], lanes)[0], -(np.arange(19) % 2))


def test_rounding_depends_neither_on_the_lanes_nor_on_what_is_shared():
    def function(matrix, x):
        def step(_, x):
            return jnp.log(jnp.exp(matrix @ x - matrix[0] * matrix[1]).sum() + x * x) / len(x)

        return lax.fori_loop(0, 50, step, x)

    rng = np.random.default_rng(0)
    for size in 3, 21:
        matrix, x = rng.random((size, size)), rng.random((5, size))
        results = [compiled(function, [matrix, x], [False, True], lanes)[0] for lanes in LANES]
        results += [compiled(function, [np.tile(matrix, (5, 1, 1)), x], [True, True], 8)[0]]
        assert len({result.tobytes() for result in results}) == 1
        np.testing.assert_allclose(results[0], oracle(function, [matrix, x], [False, True])[0], 1e-13)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (jnp.linalg.eigvalsh, "eigh"),
        (lambda x: x.at[0].apply(jnp.sin), "function of its own"),
        (lambda x: x.astype(jnp.bfloat16), "bfloat16"),
        (lambda x: x * 1j, "complex"),
        (lambda x: jax.debug.print("{}", x), "side effect"),
    ],
)
def test_what_it_cannot_compile_is_refused(function, reason):
    with pytest.raises(UnsupportedError, match=reason):
        compiled(function, [np.ones((2, 2, 2))], [True], 4)


@pytest.mark.parametrize(
    ("triple", "cpu", "width", "has", "lacks"),
    [
        ("aarch64-unknown-linux-gnu", "generic", 2, "fmla", "xmm"),
        ("arm64-apple-darwin", "apple-m1", 4, "fmla", "xmm"),
        ("x86_64-unknown-linux-gnu", "x86-64", 2, "mulpd", "ymm"),
        ("x86_64-pc-windows-msvc", "haswell", 4, "vfmadd", "zmm"),
    ],
)
def test_the_code_compiles_for_other_cpus(triple, cpu, width, has, lacks):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    programs = [(rounded, [np.zeros(1)] * 2, [True] * 2), (exact, [np.zeros(1)] * 2, [True] * 2)]
    assembly = ""
    for program, lanes in zip([*programs, *map(random_program, range(4))], [width, 1] * 3, strict=True):
        module, machine = optimised(source(translated(*program)[0], lanes, width, triple).text, triple, cpu, "")
        assembly += machine.emit_assembly(module)
    assert has in assembly and lacks not in assembly


def test_a_table_is_not_copied_when_its_own_row_enters_the_same_loop():
    def function(table, count):
        def refine(carry):
            table, row, k = carry
            following = row + table[k + 1]
            return table.at[k].set(2 * row), following, k + 1

        def pop(k, table):
            return jax.lax.while_loop(lambda carry: carry[2] < count, refine, (table, table[k], k))[0]

        return jax.lax.fori_loop(0, count, pop, table)

    arrays = [np.random.default_rng(0).integers(9, size=(3, 40, 80)).astype(float), np.array([3, 0, 5])]
    check(function, arrays, [True, True])
    assert Kernel(translated(function, arrays, [True, True])[0], 1).source.scratch < 1.5 * arrays[0][0].nbytes
