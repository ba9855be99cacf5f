"""The TorchX components, as installed. opd.py is a link to the repository's components/opd.py."""
