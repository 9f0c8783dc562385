"""The "auto" backend: NumPy answers until MAX is compiled, checked, and has proved faster."""
