"""Models whose sizes change: few programs serve all sizes, and every result is right."""
