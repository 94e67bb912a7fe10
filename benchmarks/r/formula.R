# Prints the seconds and the log-likelihood of a whole fit by lme4 or glmmTMB.
job <- jsonlite::fromJSON(commandArgs(trailingOnly = TRUE))
fitter <- getExportedValue(job$package, if (job$package == "lme4") "glmer" else "glmmTMB")
table <- as.data.frame(job$table)
seconds <- system.time({
  fit <- fitter(as.formula(job$formula), data = table, family = job$family)
  vcov(fit)
})
cat(seconds[["elapsed"]], format(as.numeric(logLik(fit)), digits = 17), "\n")
