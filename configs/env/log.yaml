name: log
path: ??? # a CSV or TSV file with one row for each step
