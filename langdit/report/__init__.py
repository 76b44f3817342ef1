"""Puts the findings of `langdit.stats` into sentences, tables, figures and pages. It computes no statistic.

A `summary.Summary` holds a sweep's `sentences`, `warnings` and `tables`. `terminal` prints it, and `writer` writes it
to a `folder` with its `figures`. `formatting` and `wording` have the numbers and phrases that they all share.
"""
