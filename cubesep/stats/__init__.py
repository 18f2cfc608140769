"""Statistics that test a cleaned map against its ensembles."""
