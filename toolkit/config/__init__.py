"""Run configs: our YAML, and ML-Agents trainer files."""
