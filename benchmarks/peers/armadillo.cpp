// EM iterations of Armadillo's gmm_full and gmm_diag, for ctypes. REAL is float or double.

#include <algorithm>
#include <armadillo>

using namespace arma;

// Armadillo has no tolerance to set, and stops once the likelihood is constant to rounding. It
// cannot do so before its second iteration, so calls of two make it do all of them.
template <typename Model>
static bool run_steps(Model& model, const Mat<REAL>& x, int step_count) {
  for (; step_count > 0; step_count -= 2) {
    const int count = std::min(step_count, 2);
    if (!model.learn(x, model.n_gaus(), eucl_dist, keep_existing, 0, count, 0, false)) return false;
  }
  return true;
}

// Arrays are in C order. The fitted means overwrite `means`. Returns whether every step succeeded.
extern "C" bool fit(bool is_full, int n, int d, int k, int step_count, REAL* rows, REAL* weights,
                    REAL* means, REAL* covariances) {
  const Mat<REAL> x(rows, d, n, false);
  Mat<REAL> mean_columns(means, d, k, false, true);
  const Row<REAL> weight_row(weights, k);
  bool is_ok;
  if (is_full) {
    gmm_priv::gmm_full<REAL> model;
    model.set_params(mean_columns, Cube<REAL>(covariances, d, d, k), weight_row);
    is_ok = run_steps(model, x, step_count);
    mean_columns = model.means;
  } else {
    gmm_priv::gmm_diag<REAL> model;
    model.set_params(mean_columns, Mat<REAL>(covariances, d, k), weight_row);
    is_ok = run_steps(model, x, step_count);
    mean_columns = model.means;
  }
  return is_ok;
}
