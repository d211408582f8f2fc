"""From kernels to source: arguments, selectors, in-place fusion and dialects."""
