"""An expert's Numba kernel for each job: compiled for its size, one run at a time, on all cores."""

import numba
import numpy as np
from problems import AUTOMATA_RATE, EPSILON, Q_RATE, STEPS, TS
from scipy.integrate import RK45

fast = {"fastmath": True, "error_model": "numpy"}
inlined, threaded = numba.njit(inline="always", **fast), numba.njit(parallel=True, **fast)
U64, F32 = np.uint64, np.float32


def _field(n, S):
    """`field(R, T, z, out, work)` on flat `[player, state, action]` vectors. One state gives the replicator."""

    @inlined
    def replicator(R, T, z, out, work):
        for a in range(n):
            mine = theirs = 0.0
            for b in range(n):
                mine += R[0, 0, a, b] * z[n + b]
                theirs += R[1, 0, b, a] * z[b]
            out[a], out[n + a] = mine, theirs
        for first in (0, n):
            mean = 0.0
            for a in range(n):
                mean += z[first + a] * out[first + a]
            for a in range(n):
                out[first + a] = z[first + a] * (out[first + a] - mean)

    @inlined
    def coupled(R, T, z, out, work):
        # Columns of work: the fundamental matrix, two mean rewards, two biases, the visits.
        for s in range(S):
            for j in range(S + 5):
                work[s, j] = (j < S) * (1 / S + (j == s))
            for a in range(n):
                for b in range(n):
                    chance = z[s * n + a] * z[(S + s) * n + b]
                    for j in range(S):
                        work[s, j] -= chance * T[s, a, b, j]
                    for k in range(2):
                        work[s, S + k] += chance * R[k, s, a, b]
        for k in range(S):
            inverse = 1 / work[k, k]
            work[k, k] = 1.0
            for j in range(S):
                work[k, j] *= inverse
            for i in range(S):
                if i != k:
                    multiple = work[i, k]
                    work[i, k] = 0.0
                    for j in range(S):
                        work[i, j] -= multiple * work[k, j]
        gain_x = gain_y = 0.0
        for s in range(S):
            for j in range(S):
                for k in range(2):
                    work[s, S + 2 + k] += work[s, j] * work[j, S + k]
                work[s, S + 4] += work[j, s] / S
            gain_x, gain_y = gain_x + work[s, S + 4] * work[s, S], gain_y + work[s, S + 4] * work[s, S + 1]
        for s in range(S):
            x, y, visits, mean_x, mean_y = s * n, (S + s) * n, work[s, S + 4], 0.0, 0.0
            for a in range(n):
                out[x + a] = out[y + a] = 0.0
            for a in range(n):
                for b in range(n):
                    for_x, for_y = R[0, s, a, b] - gain_x - work[s, S + 2], R[1, s, a, b] - gain_y - work[s, S + 3]
                    returns = visits + work[s, s]
                    for j in range(S):
                        for_x, for_y = for_x + T[s, a, b, j] * work[j, S + 2], for_y + T[s, a, b, j] * work[j, S + 3]
                        returns -= T[s, a, b, j] * work[j, s]
                    weight = z[x + a] * z[y + b] * visits**2 / returns
                    out[x + a] += weight * for_x
                    out[y + b] += weight * for_y
                    mean_x, mean_y = mean_x + weight * for_x, mean_y + weight * for_y
            for a in range(n):
                out[x + a] -= z[x + a] * mean_x
                out[y + a] -= z[y + a] * mean_y

    return replicator if S == 1 else coupled


def _dormand_prince(problem):
    _, _, S, n = problem.starts.shape
    field, size = _field(n, S), 2 * S * n
    stages = np.zeros((7, 6))
    stages[:6, :5], stages[6] = RK45.A, RK45.B
    errors, dense = RK45.E, RK45.P

    @numba.njit(**fast)
    def path(R, T, start, tolerance, out):
        z, trial, slope, slopes = start.copy(), np.empty(size), np.empty(size), np.empty((7, size))
        work, powers, t, step, saved = np.empty((S, S + 5)), np.empty((4, size)), 0.0, 0.5, 0
        field(R, T, z, slope, work)
        slopes[0] = slope
        while saved < len(TS):
            for stage in range(1, 7):
                for i in range(size):
                    move = 0.0
                    for j in range(stage):
                        move += stages[stage, j] * slopes[j, i]
                    trial[i] = z[i] + step * move
                field(R, T, trial, slope, work)
                for i in range(size):
                    slopes[stage, i] = slope[i]
            worst = 1e-10
            for i in range(size):
                error = 0.0
                for j in range(7):
                    error += errors[j] * slopes[j, i]
                worst = max(worst, step * abs(error) / (tolerance * (abs(z[i]) + 0.01)))
            if worst <= 1:
                for power in range(4):
                    for i in range(size):
                        move = 0.0
                        for j in range(7):
                            move += dense[j, power] * slopes[j, i]
                        powers[power, i] = step * move
                while saved < len(TS) and TS[saved] <= t + step:
                    w = (TS[saved] - t) / step
                    for i in range(size):
                        out[saved, i] = z[i] + w * (
                            powers[0, i] + w * (powers[1, i] + w * (powers[2, i] + w * powers[3, i]))
                        )
                    saved += 1
                for i in range(size):
                    z[i], slopes[0, i] = trial[i], slope[i]
                t += step
            step *= max(0.2, min(5.0, 0.9 * worst**-0.2))

    @threaded
    def paths(R, T, starts, tolerance, out):
        for run in numba.prange(len(starts)):
            path(R, T, starts[run], tolerance, out[run])
        return out

    starts = problem.starts.reshape(-1, size)
    return lambda tolerance: paths(
        problem.rewards, problem.transitions, starts, tolerance, np.empty((len(starts), len(TS), size))
    )


@inlined
def _random(seed):
    """The next seed and two uniforms, by SplitMix64."""
    seed += U64(0x9E3779B97F4A7C15)
    bits = (seed ^ (seed >> U64(30))) * U64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> U64(27))) * U64(0x94D049BB133111EB)
    bits ^= bits >> U64(31)
    return seed, F32(np.int32(bits >> U64(40))) * F32(2**-24), F32(np.int32(bits & U64(2**24 - 1))) * F32(2**-24)


@inlined
def _best(q, row, n):
    action, top = 0, q[row, 0]
    for other in range(1, n):
        action, top = other if q[row, other] > top else action, max(top, q[row, other])
    return action


@inlined
def _greedy(q, player, state, n):
    action, top = 0, q[player, state, 0]
    for other in range(1, n):
        action, top = other if q[player, state, other] > top else action, max(top, q[player, state, other])
    return action, top


@inlined
def _explored(action, uniform, epsilon, n):
    return U64(min(int(uniform * (F32(n) / epsilon)), n - 1) if uniform < epsilon else action)


def _learning(problem):
    _, _, S, n = problem.starts.shape
    policies = (EPSILON / n + (1 - EPSILON) * np.eye(n)).astype(F32)
    targets, rates = (
        np.stack([policies @ problem.rewards[0, 0].T, policies @ problem.rewards[1, 0]]),
        F32(Q_RATE) * policies,
    )

    @inlined
    def model(targets, rates, memory, seed):
        q = np.empty((2, n), F32)
        q[:] = memory[:, 0]
        for _ in range(STEPS):
            a, b = _best(q, 0, n), _best(q, 1, n)
            for i in range(n):
                q[0, i] += rates[a, i] * (targets[0, b, i] - q[0, i])
                q[1, i] += rates[b, i] * (targets[1, a, i] - q[1, i])
        memory[:, 0] = q

    @inlined
    def learners(R, _, q, seed):
        for _ in range(STEPS):
            seed, u, v = _random(seed)
            a, b = (
                _explored(_greedy(q, 0, 0, n)[0], u, F32(EPSILON), n),
                _explored(_greedy(q, 1, 0, n)[0], v, F32(EPSILON), n),
            )
            q[0, 0, a] += F32(Q_RATE) * (R[0, 0, a, b] - q[0, 0, a])
            q[1, 0, b] += F32(Q_RATE) * (R[1, 0, a, b] - q[1, 0, b])

    @inlined
    def reinforced_draw(x, k, s, taken, size, uniform):
        total, drawn = F32(0), 0
        for a in range(n):
            x[k, s, a] += size * (F32(a == taken) - x[k, s, a])
            total += x[k, s, a]
            drawn += (total < uniform) & (a < n - 1)
        return U64(drawn)

    @inlined
    def automata(R, thresholds, x, seed):
        taken, before, visited, earned_x, earned_y = np.zeros((2, S), U64), np.zeros((2, S)), np.full(S, -1), 0.0, 0.0
        seed, u, _ = _random(seed)
        s = U64(u * S)
        for t in range(STEPS):
            seed, u, v = _random(seed)
            seed, w, _ = _random(seed)
            size = F32(AUTOMATA_RATE) * F32(visited[s] >= 0) / F32(t - visited[s])
            a = taken[0, s] = reinforced_draw(x, 0, s, taken[0, s], size * F32(earned_x - before[0, s]), u)
            b = taken[1, s] = reinforced_draw(x, 1, s, taken[1, s], size * F32(earned_y - before[1, s]), v)
            before[0, s], before[1, s], visited[s] = earned_x, earned_y, t
            earned_x, earned_y, passed = earned_x + R[0, s, a, b], earned_y + R[1, s, a, b], 0
            for j in range(S - 1):
                passed += thresholds[s, a, b, j] < w
            s = U64(passed)

    one = {"q-model": model, "q-learners": learners, "automata": automata}[problem.name]

    @threaded
    def runs(R, thresholds, starts, seeds):
        ends = np.empty_like(starts)
        for run in numba.prange(len(starts)):
            memory = starts[run].copy()
            one(R, thresholds, memory, seeds[run])
            ends[run] = memory
        return ends

    seeds = np.random.default_rng(0).integers(2**64, size=len(problem.starts), dtype=U64)
    tables = (targets, rates) if one is model else (problem.rewards, problem.transitions.cumsum(-1))
    return lambda _: runs(*tables, problem.starts, seeds)


def in_numba(problem):
    return _dormand_prince(problem) if problem.starts.dtype == np.float64 else _learning(problem)


@threaded
def collusion(profits, start, seeds, steps, rate, decay, discount):
    """Memory-one Q-learners with a decaying ε."""
    n, ends = profits.shape[-1], np.empty((len(seeds), *start.shape), F32)
    for run in numba.prange(len(seeds)):
        q, seed, s, epsilon = start.copy(), seeds[run], U64(0), 1.0
        for _ in range(steps):
            seed, u, v = _random(seed)
            a, b = (
                _explored(_greedy(q, 0, s, n)[0], u, F32(epsilon), n),
                _explored(_greedy(q, 1, s, n)[0], v, F32(epsilon), n),
            )
            following = a * U64(n) + b
            q[0, s, a] += rate * (profits[0, a, b] + discount * _greedy(q, 0, following, n)[1] - q[0, s, a])
            q[1, s, b] += rate * (profits[1, a, b] + discount * _greedy(q, 1, following, n)[1] - q[1, s, b])
            s, epsilon = following, epsilon * decay
        ends[run] = q
    return ends


def network_q_learners(n):
    """For `n` actions. The network is the index arrays of a CSR matrix."""

    @threaded
    def run_all(first, neighbours, payoffs, start, seeds, steps, rate, epsilon):
        players, ends = len(start), np.empty((len(seeds), *start.shape), F32)
        for run in numba.prange(len(seeds)):
            q, seed, actions = start.copy(), seeds[run], np.empty(players, np.uint8)
            for _ in range(steps):
                for i in range(players):
                    seed, u, _ = _random(seed)
                    actions[i] = _explored(_best(q, i, n), u, epsilon, n)
                for i in range(players):
                    a, reward = actions[i], F32(0)
                    for edge in range(first[i], first[i + 1]):
                        reward += payoffs[a, actions[neighbours[edge]]]
                    q[i, a] += rate * (reward - q[i, a])
            ends[run] = q
        return ends

    return run_all


@threaded
def collusion_until_stable(profits, start, seeds, patience, rate, decay, discount):
    """The step at which each run stops. It keeps each state's greedy action, and seldom has to search a row."""
    n, stops = profits.shape[-1], np.empty(len(seeds), np.int64)
    for run in numba.prange(len(seeds)):
        q, seed, s, epsilon, step, calm = start.copy(), seeds[run], U64(0), 1.0, 0, 0
        best = start.argmax(2).astype(U64)
        while calm < patience:
            seed, u, v = _random(seed)
            a, b = _explored(best[0, s], u, F32(epsilon), n), _explored(best[1, s], v, F32(epsilon), n)
            following = a * U64(n) + b
            for k, own in ((0, a), (1, b)):
                leader, old = best[k, s], q[k, s, own]
                q[k, s, own] = new = old + rate * (
                    profits[k, a, b] + discount * q[k, following, best[k, following]] - old
                )
                if own != leader:
                    best[k, s] = own if new > q[k, s, leader] else leader
                elif new < old:
                    best[k, s] = _greedy(q, k, s, n)[0]
                if best[k, s] != leader:
                    calm = -1
            s, epsilon, step, calm = following, epsilon * decay, step + 1, calm + 1
        stops[run] = step
    return stops


def fermi(n):
    """For `n` actions. It works out payoffs only when two members differ."""

    @inlined
    def member(counts, rank):
        action, total = 0, 0.0
        for other in range(n - 1):
            total += counts[other]
            action += np.int64(total <= rank)
        return action

    @threaded
    def run_all(payoffs, start, seeds, steps, selection, mutation):
        size, ends = start.sum(), np.empty((len(seeds), n))
        for run in numba.prange(len(seeds)):
            counts, seed = start.copy(), seeds[run]
            for _ in range(steps):
                seed, u, v = _random(seed)
                seed, mutates, copies = _random(seed)
                old = member(counts, u * size)
                counts[old] -= 1
                new = (old + 1 + int(v * (n - 1))) % n if mutates < mutation else member(counts, v * (size - 1))
                if mutates >= mutation and new != old:
                    met = new
                    gain = payoffs[met, old] - payoffs[met, met]
                    for other in range(n):
                        gain += (payoffs[met, other] - payoffs[old, other]) * counts[other]
                    new = met if copies * (1 + np.exp(-selection * gain / (size - 1))) < 1 else old
                counts[new] += 1
            ends[run] = counts / size
        return ends

    return run_all
