"""What all operations share: the choice of backend, records, numerics and sharding."""
