"""From a sweep file to its plan: variants, comparisons, runs and costs."""
