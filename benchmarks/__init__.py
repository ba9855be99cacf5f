"""elastic_opd beside torchft, torchrun and TRL. See docs/performance.md."""
