# Writes formula_references.json: what model.matrix makes of generated formulas.
# From the repository root: Rscript tests/formulas/formula_references.R [seed] [count] [output]
arguments <- replace(c("1", "400", "tests/formulas/formula_references.json"),
                     seq_along(commandArgs(TRUE)), commandArgs(TRUE))
set.seed(as.integer(arguments[1]))
count <- as.integer(arguments[2])

pick <- function(...) { choices <- c(...); choices[sample(length(choices), 1)] }
with_missing <- function(values, rows) replace(values, rows, NA)
table <- expand.grid(a = c("p", "q", "r"), b = c("u", "v"), k = c(1, 2, 10), stringsAsFactors = FALSE)
table$x <- sample(2:9, 18, TRUE)
table$z <- sample(-4:7, 18, TRUE)
table$y <- sample(1:18)
table$flag <- sample(c(TRUE, FALSE), 18, TRUE)
table$gap <- with_missing(sample(0:3, 18, TRUE), c(2, 9))
table$maybe <- with_missing(sample(c(TRUE, FALSE), 18, TRUE), c(9, 13, 14))
table$word <- with_missing(sample(c("m", "n", "o"), 18, TRUE), c(5, 13))

# Operands get parentheses only at random, so that precedence decides the rest.
join <- function(left, operator, right) {
  text <- paste(left, operator, right)
  if (runif(1) < 0.55) paste0("(", text, ")") else text
}
generate_terms <- function(depth) {
  if (depth == 0 || runif(1) < 0.12) {
    return(pick(rep(c("a", "b", "x", "z"), 4), "flag", "factor(k)", "y", "gap", "cbind(x, z)",
                "poly(z, 2, raw = TRUE)", "0", "1", "1", "-1"))
  }
  if (runif(1) < 0.1) return(paste0("(", generate_terms(depth - 1), ")^", pick(2, 2, 3)))
  operator <- pick("+", "+", "+", "+", "-", ":", ":", "*", "*", "/", "%in%")
  join(generate_terms(depth - 1), operator, generate_terms(depth - 1))
}
generate_number <- function(depth) {
  if (depth == 0) return(pick("x", "z", "k", "gap", "gap", "maybe", "2", ".5", "3L", "1e1"))
  inner <- function() generate_number(depth - 1)
  switch(pick(1, 1, 1, 1, 2:8),
    join(inner(), pick("+", "-", "*"), inner()),
    paste0("-", inner()),
    paste0(inner(), pick("^2", "/4", "^0", "/2^-1", "/2^2^0")),
    sprintf("ifelse(%s, %s, %s)", generate_logical(depth - 1), inner(), inner()),
    sprintf("%s(%s, %s)", pick("pmin", "pmax"), inner(), inner()),
    sprintf("%s(%s)", pick("abs", "floor", "as.numeric"), inner()),
    generate_logical(depth - 1),
    sprintf("scale(%s + x, %s)", inner(), pick("scale = FALSE", "center = 1, scale = 2")))
}
generate_logical <- function(depth) {
  if (depth == 0) {
    return(pick("flag", "maybe", "maybe", "(word == 'm')", "(a != 'q')", "word %in% c('n', NA)",
                "(factor(maybe) == TRUE)", "factor(k) %in% c(1, '2')", "(k == '10')", "is.na(gap)",
                "gap %in% 1:2", "k %in% c(1, 2)", "(factor(gap) != 1)", "word %in% 'o'"))
  }
  switch(pick(1, 1, 2, 2, 3, 4),
    join(generate_number(depth - 1), pick("<", "<=", ">", ">=", "==", "!="), generate_number(depth - 1)),
    join(generate_logical(depth - 1), pick("&", "|"), generate_logical(depth - 1)),
    paste0("!", generate_logical(depth - 1)),
    join(generate_number(depth - 1), "%in%", "c(0, 1, 4)"))
}

# Each distinct column is stored once, and a case lists the indices of its columns.
columns <- list()
describe <- function(terms) {
  x <- tryCatch(suppressWarnings(model.matrix(as.formula(paste("y ~", terms)), table)),
                error = function(error) NULL)
  if (is.null(x) || ncol(x) > 40 || nrow(x) == 0) return(NULL)
  keys <- vapply(seq_len(ncol(x)), function(j) {
    values <- replace(rep(NA, 18), as.integer(rownames(x)), x[, j])
    key <- as.character(jsonlite::toJSON(list(colnames(x)[j], values), auto_unbox = TRUE,
                                         digits = I(11), na = "null"))
    columns[[key]] <<- TRUE
    key
  }, "")
  as.character(jsonlite::toJSON(list(terms, I(match(keys, names(columns)) - 1)), auto_unbox = TRUE))
}
generate_cases <- function(count, generate) {
  cases <- list()
  while (length(cases) < count) { terms <- generate(); cases[[terms]] <- describe(terms) }
  unlist(cases)
}
cases <- c(
  sapply(c(
    "(x - 1)", "(x + z - 1)^2", "(0 + a) + x", "0 + a + 1", "x - (z - 1)", "x - 0", "x %in% a",
    "(1 + x):a", "(1 + x) * a", "y + x", "x:y + y", "x:z + x:a", "x:a + a:b", "a:b", "1 * a", "1 / a",
    "0 + x:a + b", "-a:b + x", "x + gap - gap", "(x + z + k)^20", "I(x * k %in% c(1, 2))",
    "I(1 - k %in% c(2))", "scale(poly(x, 2, raw = TRUE))", "scale(cbind(x, gap), center = FALSE)",
    "scale(maybe)", "scale(cbind(x, z), c(1, 2), c(3, 4))", "poly(x, 3):b", "I(poly(x, 2) * z)",
    "relevel(factor(k), ref = 2)", "relevel(factor(k), ref = '10')", "relevel(factor(word), 3)",
    "I(factor(flag) == TRUE)", "I(factor(k) %in% c(1, '2'))", "ifelse(flag, gap, 0)",
    "ifelse(x > 4, z, NA)", "I(x - mean(maybe, na.rm = TRUE))", "I(x/sd(maybe, na.rm = TRUE))",
    "factor(k, levels = c(10, 1, 2))", "cbind(first = x, z, x + z)", "factor(k/10) + log(x + 1e5)"
  ), describe),
  generate_cases(count, function() generate_terms(pick(2, 3, 3, 4))),
  generate_cases(count / 2, function() sprintf("I(%s)", pick(generate_number(pick(2, 3)), generate_logical(2))))
)
writeLines(c(
  sprintf('{"version": "%s",', getRversion()),
  sprintf('"table": %s,', jsonlite::toJSON(as.list(table), na = "null")),
  '"cases": [', paste(cases, collapse = ",\n"), '],',
  '"columns": [', paste(names(columns), collapse = ",\n"), ']}'
), arguments[3])
