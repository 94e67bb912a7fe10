"""Standard errors of derived quantities, profiles and result tables."""
