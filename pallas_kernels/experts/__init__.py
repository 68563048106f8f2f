"""A mixture of experts: the contract is in `ops`, and the specification in `reference`."""
