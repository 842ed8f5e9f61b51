"""Running many simulations, on a pool or over MPI, and the store that holds them."""
