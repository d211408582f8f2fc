"""From a graph to results: partitions, memory, caches and the Model."""
