"""What kernels are built from: compiling and caching, shared state, vectors, random numbers."""
