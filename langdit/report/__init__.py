"""Sentences, tables, figures and pages. It computes no statistic."""
