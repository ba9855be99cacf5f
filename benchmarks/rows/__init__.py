"""Each module gives `measure(bench)`, which returns raw figures, and `lines(figures)` for the table."""
