"""The parts of the chain that only a queue with workers has."""
