"""The tables of a report. Each is a function from findings to a `table.Table` of text."""
