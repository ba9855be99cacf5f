"""The run directory: its records, its status and its report. Nothing here imports torch."""
