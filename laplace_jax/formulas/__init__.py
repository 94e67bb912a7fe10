"""The lme4 formula front end."""
