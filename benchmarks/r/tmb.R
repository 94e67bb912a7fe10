# Prints the taping time, value and gradient at the first point, then seconds for each other point.
# Without points, it prints the seconds and the log-likelihood of a whole fit.
suppressMessages(library(TMB))
job <- jsonlite::fromJSON(commandArgs(trailingOnly = TRUE))
dyn.load(dynlib("models"))
invisible(openmp(job$threads, DLL = "models"))

parameters <- lapply(job$parameters, as.numeric)
parameters$b <- matrix(0, max(job$g) + 1, length(parameters$log_sd))
data <- list(family = job$family, y = job$y, X = t(job$columns), g = job$g)
tape <- function() MakeADFun(data, parameters, random = "b", DLL = "models", silent = TRUE)

if (is.null(job$points)) {
  seconds <- system.time({
    model <- tape()
    best <- nlminb(model$par, model$fn, model$gr)
    sdreport(model, skip.delta.method = TRUE)
  })
  cat(seconds[["elapsed"]], format(-best$objective, digits = 17), "\n")
  quit()
}

# The first gradient builds further tapes, so it counts as set-up.
setup <- system.time({
  model <- tape()
  model$env$random.start <- expression(last.par[random])
  first <- c(model$fn(job$points[1, ]), model$gr(job$points[1, ]))
})
cat(setup[["elapsed"]], format(-first, digits = 17), "\n")

for (i in seq_len(nrow(job$points))[-1]) {
  began <- Sys.time()
  model$fn(job$points[i, ])
  model$gr(job$points[i, ])
  cat(as.numeric(Sys.time() - began, units = "secs"), "\n")
}
