// Baselines for gpu.py: one thread per run, with everything in registers. N actions, S states and KIND are macros.
// Arrays are laid out as in problems.py.
#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)
#define SIZE (2 * S * N)
#define REWARD(k, s, a, b) R[(((k) * S + (s)) * N + (a)) * N + (b)]
#define MOVE(s, a, b, j) T[(((s) * N + (a)) * N + (b)) * S + (j)]

__device__ inline void field(const double* R, const double* T, const double* z, double* out) {
  double Z[S][S], mean[2][S] = {}, bias[2][S] = {}, visits[S] = {}, gain[2] = {};
  if (S > 1) {
    EACH(s, S) {
      EACH(j, S) Z[s][j] = 1.0 / S + (s == j);
      EACH(a, N) EACH(b, N) {
        double chance = z[s * N + a] * z[(S + s) * N + b];
        EACH(j, S) Z[s][j] -= chance * MOVE(s, a, b, j);
        EACH(k, 2) mean[k][s] += chance * REWARD(k, s, a, b);
      }
    }
    EACH(k, S) {
      double inverse = 1 / Z[k][k];
      Z[k][k] = 1;
      EACH(j, S) Z[k][j] *= inverse;
      EACH(i, S) if (i != k) {
        double multiple = Z[i][k];
        Z[i][k] = 0;
        EACH(j, S) Z[i][j] -= multiple * Z[k][j];
      }
    }
    EACH(s, S) EACH(j, S) {
      visits[s] += Z[j][s] / S;
      EACH(k, 2) bias[k][s] += Z[s][j] * mean[k][j];
    }
    EACH(k, 2) EACH(s, S) gain[k] += visits[s] * mean[k][s];
  }
  EACH(i, SIZE) out[i] = 0;
  EACH(s, S) {
    double total[2] = {};
    EACH(a, N) EACH(b, N) {
      double weight = z[s * N + a] * z[(S + s) * N + b];
      if (S > 1) {
        double returns = visits[s] + Z[s][s];
        EACH(j, S) returns -= MOVE(s, a, b, j) * Z[j][s];
        weight *= visits[s] * visits[s] / returns;
      }
      EACH(k, 2) {
        double excess = REWARD(k, s, a, b) - gain[k] - bias[k][s];
        if (S > 1) EACH(j, S) excess += MOVE(s, a, b, j) * bias[k][j];
        out[(k * S + s) * N + (k ? b : a)] += weight * excess;
        total[k] += weight * excess;
      }
    }
    EACH(k, 2) EACH(a, N) out[(k * S + s) * N + a] -= z[(k * S + s) * N + a] * total[k];
  }
}

// Classical Runge–Kutta, from time 0 to `end`.
extern "C" __global__ void ode(const double* R, const double* T, double* runs, int count, int steps, double end) {
  int run = blockIdx.x * blockDim.x + threadIdx.x;
  if (run >= count) return;
  double z[SIZE], trial[SIZE], slope[SIZE], next[SIZE], h = end / steps;
  EACH(i, SIZE) z[i] = runs[run * SIZE + i];
  for (int step = 0; step < steps; step++) {
    EACH(i, SIZE) trial[i] = next[i] = z[i];
    EACH(stage, 4) {
      field(R, T, trial, slope);
      EACH(i, SIZE) {
        next[i] += h * (stage % 3 ? 1.0 / 3 : 1.0 / 6) * slope[i];
        trial[i] = z[i] + h * (stage < 2 ? 0.5 : 1.0) * slope[i];
      }
    }
    EACH(i, SIZE) z[i] = next[i];
  }
  EACH(i, SIZE) runs[run * SIZE + i] = z[i];
}

// A permuted congruential generator.
__device__ inline float uniform(unsigned& seed) {
  seed = seed * 747796405u + 2891336453u;
  unsigned bits = ((seed >> ((seed >> 28) + 4)) ^ seed) * 277803737u;
  return (((bits >> 22) ^ bits) >> 8) * (1.0f / (1 << 24));
}

// KIND is 0 for the Q-learning model, 1 for Q-learners and 2 for automata.
extern "C" __global__ void learn(const float* R, const float* T, float* runs, const unsigned* seeds, int count, int steps,
                                 float rate, float epsilon) {
  int run = blockIdx.x * blockDim.x + threadIdx.x;
  if (run >= count) return;
  unsigned seed = seeds[run];
  float m[2][S][N], since[2][S] = {};
  int taken[2][S] = {}, visited[S], state = uniform(seed) * S;
  EACH(k, 2) EACH(s, S) EACH(a, N) m[k][s][a] = runs[run * SIZE + (k * S + s) * N + a];
  EACH(s, S) visited[s] = -1;
  for (int t = 0; t < steps; t++) {
    int act[2] = {};
    if (KIND < 2) {
      EACH(k, 2) {
        float top = m[k][0][0];
        EACH(a, N) if (m[k][0][a] > top) top = m[k][0][a], act[k] = a;
        if (KIND == 1) {
          float u = uniform(seed);
          if (u < epsilon) act[k] = min(int(u / epsilon * N), N - 1);
        }
      }
      EACH(k, 2) EACH(a, N) {
        if (KIND == 1) {
          if (a == act[k]) m[k][0][a] += rate * (REWARD(k, 0, act[0], act[1]) - m[k][0][a]);
          continue;
        }
        float target = 0;
        EACH(b, N) target += (epsilon / N + (1 - epsilon) * (b == act[1 - k])) * (k ? REWARD(1, 0, b, a) : REWARD(0, 0, a, b));
        m[k][0][a] += rate * (epsilon / N + (1 - epsilon) * (a == act[k])) * (target - m[k][0][a]);
      }
      continue;
    }
    EACH(k, 2) {
      float u = uniform(seed);
      EACH(s, S) if (s == state) {
        float size = visited[s] < 0 ? 0 : rate * since[k][s] / (t - visited[s]), total = 0;
        EACH(a, N) {
          m[k][s][a] += size * ((a == taken[k][s]) - m[k][s][a]);
          total += m[k][s][a];
          act[k] += a < N - 1 && total < u;
        }
        taken[k][s] = act[k], since[k][s] = 0;
      }
    }
    EACH(s, S) {
      if (s == state) visited[s] = t;
      EACH(k, 2) since[k][s] += REWARD(k, state, act[0], act[1]);
    }
    float u = uniform(seed), total = 0;
    int following = 0;
    EACH(j, S - 1) total += MOVE(state, act[0], act[1], j), following += total < u;
    state = following;
  }
  EACH(k, 2) EACH(s, S) EACH(a, N) runs[run * SIZE + (k * S + s) * N + a] = m[k][s][a];
}
