// The benchmark's models for TMB. Parameters are ordered as in ../models.py.
#include <TMB.hpp>

template <class Type>
Type objective_function<Type>::operator()() {
  DATA_STRING(family);
  DATA_VECTOR(y);
  DATA_MATRIX(X);
  DATA_IVECTOR(g);
  PARAMETER_VECTOR(beta);
  PARAMETER_VECTOR(log_sd);
  PARAMETER_VECTOR(extra);
  PARAMETER_MATRIX(b);

  int q = b.cols();
  vector<Type> sd = exp(log_sd);
  // Independent accumulators let TMB spread the work over the cores.
  parallel_accumulator<Type> nll(this);

  for (int j = 0; j < b.rows(); j++) {
    int next = 0;
    for (int k = 0; k < q; k++) {
      Type mean = 0;
      if (family == "poisson")
        for (int l = 0; l < k; l++) mean += extra(next++) * b(j, l);
      nll -= dnorm(b(j, k), mean, sd(k), true);
    }
  }

  if (family == "pk") {
    Type sigma = exp(extra(0));
    for (int i = 0; i < y.size(); i++) {
      Type ka = exp(beta(0) + b(g(i), 0)), volume = exp(beta(2) + b(g(i), 2));
      Type ke = exp(beta(1) + b(g(i), 1)) / volume, t = X(i, 0);
      Type mean = Type(320) * ka / (volume * (ka - ke)) * (exp(-ke * t) - exp(-ka * t));
      nll -= dnorm(y(i), mean, sigma, true);
    }
    return nll;
  }

  vector<Type> fixed = X * beta;
  for (int i = 0; i < y.size(); i++) {
    Type eta = fixed(i);
    for (int k = 0; k < q; k++) eta += X(i, k) * b(g(i), k);
    if (family == "poisson")
      nll -= y(i) * eta - exp(eta) - lgamma(y(i) + Type(1));
    else
      nll -= dbinom_robust(y(i), Type(1), eta, true);
  }
  return nll;
}
