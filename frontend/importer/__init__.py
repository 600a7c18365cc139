"""From a graph of ATen ops to a `graph.func`."""
