"""Log integrands and their derivatives, for each form of model."""
