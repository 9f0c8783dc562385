"""Users' own kernels: in Python, batched over a thread index, and in Mojo, run by MAX."""
