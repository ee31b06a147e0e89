"""The parts of ``HatGP``: its rows, covariates, transform, terms and saved states."""
