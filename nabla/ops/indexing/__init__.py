"""`x[key]` and `x.at[key]` (`access`), what a key picks (`keys`), and functions of indices."""
