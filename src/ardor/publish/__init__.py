"""Building, signing and validating catalogs."""
