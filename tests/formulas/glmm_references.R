# Writes glmm_references.json. From the repository root: Rscript tests/formulas/glmm_references.R
library(lme4)
library(glmmTMB)

set.seed(1)
small <- expand.grid(a = c("p", "q", "r"), b = c("u", "v"), k = c(2, 10), stringsAsFactors = FALSE)
small$x <- round(runif(12, 1, 5), 2)
small$z.1 <- round(rnorm(12), 2)
small$`my col` <- round(rnorm(12), 2)
small$flag <- small$z.1 > 0
small$gap <- replace(round(rnorm(12), 2), 4, NA)
designs <- lapply(c(
  "x * a", "a:x", "b + x:b + a - 1", "0 + a:b", "a / x", "(a+b+x)^2 - a:x", "x:b + z.1 + b + x",
  "I(x^2) + I(-x^2/3+z.1*2) + log(x) + log(x + k, 2) + sqrt(x+1)", "factor(k) * flag",
  "scale(x) + scale(z.1, scale=FALSE) + gap", "poly(x,2)*b", "poly(x, 3, raw=TRUE) + poly(z.1, 1)",
  "`my col` + exp(`my col`):b", "I(x > 2 & !b == 'u') + I(a %in% c('p', 'r') | k != 2)",
  "relevel(factor(a), ref='q') + factor(b, levels=c('v','u'))",
  "I(x - mean(x)) + ifelse(flag, x, 0) + pmin(x, 3)"
), function(terms) {
  x <- model.matrix(as.formula(paste("~", terms)), small)
  list(terms = terms, names = I(colnames(x)), matrix = unname(x[, , drop = FALSE]))
})

read <- function(name) read.csv(file.path("examples/data", name))
tight <- glmmTMBControl(optCtrl = list(rel.tol = 1e-14, sing.tol = 1e-16))
reported <- function(model, ...) {
  sds <- unlist(lapply(VarCorr(model), function(v) attr(v, "stddev")))
  list(..., loglik = c(logLik(model)), bic = BIC(model), beta = I(unname(fixef(model))),
       sd = I(unname(sds)), dispersion = sigma(model))
}
by_tmb <- function(data_file, formula, family, r_family, weights = NULL, link = NULL) {
  table <- read(data_file)
  table$w <- if (is.null(weights)) 1 else table[[weights]]
  model <- suppressWarnings(glmmTMB(as.formula(formula), table, r_family, weights = w, control = tight))
  list(data_file = data_file, formula = formula, family = family, link = link, weights = weights,
       loglik = -model$fit$objective,
       bic = 2 * model$fit$objective + length(model$fit$par) * log(nrow(table)),
       beta = I(unname(fixef(model)$cond)),
       sd = I(unname(attr(VarCorr(model)$cond[[1]], "stddev"))),
       dispersion = if (family == "gamma") sigma(model)^-2 else sigma(model))
}
by_lme4 <- function(data_file, formula, weights = NULL) {
  table <- read(data_file)
  table$w <- if (is.null(weights)) 1 else table[[weights]]
  model <- lmer(as.formula(formula), table, REML = FALSE, weights = w,
                control = lmerControl("bobyqa", optCtrl = list(rhoend = 1e-10)))
  reported(model, data_file = data_file, formula = formula, family = "gaussian", weights = weights)
}
fits <- list(
  gamma = by_tmb("sleepstudy.csv", "Reaction ~ Days + (1 | Subject)", "gamma", Gamma("log")),
  beta = by_tmb("sleepstudy.csv", "I(Reaction/500) ~ Days + (1 | Subject)", "beta", beta_family()),
  offset_and_weights = by_tmb("epil.csv", "y ~ trt + offset(log(base)) + (1 | subject)", "poisson",
                              poisson(), "period"),
  proportions = by_tmb("cbpp.csv", "incidence/size ~ period + (1 | herd)", "binomial",
                       binomial("cloglog"), "size", "cloglog"),
  precisions = by_lme4("sleepstudy.csv", "Reaction ~ Days + (Days || Subject)", "Subject"),
  nested = by_lme4("grouseticks.csv", "log1p(TICKS) ~ HEIGHT_z + (1 | LOCATION/BROOD)")
)

model <- glmmTMB(Reaction ~ Days + (Days | Subject), read("sleepstudy.csv"), control = tight)
new <- data.frame(Days = c(0, 4.5, 12), Subject = c(308, 372, 1))
at <- function(...) lapply(predict(model, new, se.fit = TRUE, allow.new.levels = TRUE, ...), unname)
predictions <- list(table = as.list(new), conditional = at(), population = at(re.form = NA))

tools <- sapply(c("lme4", "glmmTMB"), function(name) format(packageVersion(name)))
jsonlite::write_json(
  list(tools = as.list(tools), small = as.list(small), designs = designs, fits = fits,
       predictions = predictions),
  "tests/formulas/glmm_references.json", digits = 12, auto_unbox = TRUE, null = "null", na = "null"
)
