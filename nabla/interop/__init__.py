"""Models and functions of other libraries, run by Nabla. None of those is a dependency."""
