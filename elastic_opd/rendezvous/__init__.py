"""Who is in the job: the rules, the stores that hold their decisions, and torchrun's plug-in."""
