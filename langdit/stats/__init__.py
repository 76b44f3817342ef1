"""From results to contrasts to findings. It works with numbers only, and `langdit.report` puts them into words.

    results = Results(runs, evaluations, comparisons)    # results, matched_entropy
    contrasts = compute_contrasts(results)               # contrasts, comparisons, alignment, sampling_error
    findings = compute_findings(results, contrasts)      # findings, ladders, trends, curves, unusual, probes, evidence

`intervals` has the tests and intervals, `forecast` the seeds that a width takes, and `multipliers` what a difference
is worth in compute. `tuning` and `adaptive` decide what the next round adds: values to try, or seeds and samples.
"""
